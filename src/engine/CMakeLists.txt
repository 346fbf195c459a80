quire_module(engine USES step scheduler grammar)
