quire_test(grammar USES grammar)
quire_test_program(grammar_probe SOURCES grammar_probe.cpp USES grammar)
