quire_test(backend SOURCES device.cpp fixture.cpp paged_model.cpp reference.cpp rules_reference.cpp
           USES backend cpu cuda)

# Most of the suite's time goes to making inputs and computing references.
set_source_files_properties(device.cpp paged_model.cpp reference.cpp PROPERTIES COMPILE_OPTIONS -O2)
