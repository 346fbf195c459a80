quire_test(jinja USES jinja)
