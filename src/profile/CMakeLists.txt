quire_module(profile USES backend step)
