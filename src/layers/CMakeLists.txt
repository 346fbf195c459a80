quire_module(layers USES backend checkpoint step)
