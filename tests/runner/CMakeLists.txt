quire_test(runner SOURCES harness.cpp tiny_llama.cpp ../backend/rules_reference.cpp USES app checkpoint cuda engine)
