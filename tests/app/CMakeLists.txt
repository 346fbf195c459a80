quire_test(app USES app)
