# The op suite of `quire selftest`, on every back end that this machine has.
quire_test(backend USES selftest_cases)
quire_test_program(selftest_main SOURCES selftest_main.cpp USES selftest_cases)
