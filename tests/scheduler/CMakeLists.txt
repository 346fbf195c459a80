quire_test(scheduler SOURCES ../support/scripted_executor.cpp ../support/fake_matcher.cpp USES engine)
