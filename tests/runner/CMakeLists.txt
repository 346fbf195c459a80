quire_test(runner SOURCES harness.cpp tiny_llama.cpp USES app checkpoint cuda engine selftest)
