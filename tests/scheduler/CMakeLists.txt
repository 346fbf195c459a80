quire_test(scheduler SOURCES ../support/scripted_executor.cpp USES scheduler)
