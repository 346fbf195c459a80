# The programs that the Python tests in this folder drive.
quire_test_program(tokenizer_probe SOURCES tokenizer_probe.cpp USES text)
quire_test_program(template_probe SOURCES template_probe.cpp USES text)

quire_test(text USES text)
