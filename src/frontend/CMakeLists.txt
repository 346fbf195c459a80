quire_module(frontend USES step engine text grammar)
