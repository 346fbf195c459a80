quire_test(engine SOURCES ../support/scripted_executor.cpp USES engine)
