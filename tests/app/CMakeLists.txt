quire_test(app SOURCES ../support/scripted_executor.cpp USES app)
