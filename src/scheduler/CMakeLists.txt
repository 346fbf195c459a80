quire_module(scheduler USES step kv)
