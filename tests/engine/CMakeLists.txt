quire_test(engine SOURCES ../support/scripted_executor.cpp ../support/fake_matcher.cpp USES engine)
