quire_module(kv USES step LIBRARIES deps_openssl)
