quire_test(checkpoint USES checkpoint)
quire_test_program(checkpoint_probe SOURCES probe.cpp USES checkpoint)
