quire_module(step)
