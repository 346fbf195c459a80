quire_test(runner SOURCES harness.cpp tiny_fp8.cpp tiny_llama.cpp USES app checkpoint cuda engine selftest)
