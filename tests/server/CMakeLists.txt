quire_test_program(scripted_server SOURCES scripted_server.cpp ../support/scripted_executor.cpp USES server)
