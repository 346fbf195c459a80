quire_test(base USES base)
