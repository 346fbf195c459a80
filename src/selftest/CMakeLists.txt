quire_module(selftest USES backend cpu cuda EXCLUDE "_test\\.cpp$")
target_link_libraries(quire_selftest PUBLIC deps_gtest)

# The cases register themselves, so a program must link each of these objects.
file(GLOB cases CONFIGURE_DEPENDS *_test.cpp)
add_library(quire_selftest_cases OBJECT ${cases})
target_link_libraries(quire_selftest_cases PUBLIC quire_selftest)
target_compile_options(quire_selftest_cases PRIVATE -Og)

# The matrix spends most of its time in the reference.
if(NOT QUIRE_SANITIZE)
  set_source_files_properties(reference.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()
