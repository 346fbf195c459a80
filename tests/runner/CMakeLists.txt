quire_test(runner SOURCES tiny_llama.cpp USES app checkpoint cuda engine)
