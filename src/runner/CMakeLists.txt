quire_module(runner USES step layers backend)
