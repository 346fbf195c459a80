quire_module(grammar USES text LIBRARIES deps_xgrammar)
