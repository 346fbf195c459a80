quire_module(text LIBRARIES deps_pcre2)
