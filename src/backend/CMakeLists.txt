quire_module(backend)
