quire_test(frontend SOURCES ../support/scripted_executor.cpp USES frontend)
