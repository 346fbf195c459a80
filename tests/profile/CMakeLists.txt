quire_test(profile USES cpu profile)
