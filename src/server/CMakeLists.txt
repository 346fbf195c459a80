quire_module(server USES frontend)
