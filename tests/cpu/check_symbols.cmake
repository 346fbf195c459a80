# Fails if the kernels of one instruction set define a function outside their namespace. The linker could hand it to
# code that must run on a machine without those instructions.
if(NOT OBJECTS)
  message(FATAL_ERROR "no kernel objects were given")
endif()
foreach(object ${OBJECTS})
  string(REGEX REPLACE ".*/quire_cpu_([a-z0-9_]+)\\.dir/.*" "\\1" name "${object}")
  string(LENGTH "${name}" length)
  execute_process(COMMAND "${NM}" --extern-only --defined-only "${object}" OUTPUT_VARIABLE symbols
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
  # Highway has a namespace for each of its targets too.
  list(FILTER functions EXCLUDE REGEX "5quire3cpu${length}${name}|3hwy[0-9]+N_")
  if(functions)
    message(FATAL_ERROR "the ${name} kernels define shared functions:${functions}")
  endif()
endforeach()
