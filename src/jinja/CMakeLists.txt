quire_module(jinja)
