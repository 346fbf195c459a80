quire_module(base)
target_compile_definitions(quire_base PRIVATE QUIRE_VERSION="${PROJECT_VERSION}")
