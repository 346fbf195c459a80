quire_module(server USES frontend LIBRARIES deps_openssl)
