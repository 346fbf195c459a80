quire_module(app USES checkpoint cpu cuda engine frontend models runner server step text EXCLUDE "/main\\.cpp$")

# It runs once, so CLI11 is not worth the compiler's time.
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(quire main.cpp)
target_link_libraries(quire PRIVATE quire_app)
