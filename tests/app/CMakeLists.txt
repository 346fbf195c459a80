quire_test(app SOURCES ../support/scripted_executor.cpp USES app)
target_compile_definitions(app_test PRIVATE QUIRE_VLLM_FLAGS="${CMAKE_CURRENT_SOURCE_DIR}/vllm_flags.txt")
set_source_files_properties(command_line_test.cpp PROPERTIES COMPILE_OPTIONS -O0)
