quire_module(text USES jinja LIBRARIES deps_pcre2)
