quire_module(grammar USES text)
