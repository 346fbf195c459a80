# Each target is NAME.cpp, NAME.dict and seeds/NAME. scripts/fuzz links it with libFuzzer; any other build links it with
# replay.cpp, and CTest makes RUNS seeded mutations.
add_library(fuzz_replay OBJECT EXCLUDE_FROM_ALL replay.cpp)
target_include_directories(fuzz_replay PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_compile_options(fuzz_replay PRIVATE -Og)

function(quire_fuzz_target name runs)
  quire_test_program(fuzz_${name}_test SOURCES ${name}.cpp ${ARGN})
  if(QUIRE_SANITIZE MATCHES fuzzer)
    target_link_options(fuzz_${name}_test PRIVATE -fsanitize=fuzzer)
  else()
    target_link_libraries(fuzz_${name}_test PRIVATE fuzz_replay)
    add_test(NAME fuzz_${name} COMMAND fuzz_${name}_test seeds/${name} ${name}.dict ${runs}
             WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  endif()
endfunction()

quire_fuzz_target(calls 10000 USES text)
quire_fuzz_target(template 10000 USES jinja)
quire_fuzz_target(tokenizer 2500 USES text)

if(QUIRE_SANITIZE MATCHES fuzzer)
  # The rest of the module is an HTTP client, which is slow to compile.
  set(checkpoint "${PROJECT_SOURCE_DIR}/src/checkpoint")
  set(common "${checkpoint}/files.cpp" "${checkpoint}/json.cpp" "${checkpoint}/tensor_file.cpp")
  file(GLOB torch "${checkpoint}/torch_file.cpp" "${checkpoint}/torch/*.cpp")
  quire_fuzz_target(safetensors 0 ${common} "${checkpoint}/safetensors.cpp" USES base)
  quire_fuzz_target(torch 0 ${common} ${torch} USES base)
  foreach(name safetensors torch)
    target_include_directories(fuzz_${name}_test PRIVATE "${PROJECT_BINARY_DIR}/visible/checkpoint")
  endforeach()
else()
  quire_fuzz_target(safetensors 5000 USES checkpoint)
  quire_fuzz_target(torch 10000 USES checkpoint)
endif()
