quire_test(parsers USES text)
quire_test_program(parser_probe SOURCES parser_probe.cpp USES text)
