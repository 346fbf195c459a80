quire_module(models USES layers)
