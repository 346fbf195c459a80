quire_test(cpu USES cpu)

add_test(NAME cpu_symbols
         COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" "-DOBJECTS=$<GENEX_EVAL:$<TARGET_PROPERTY:quire_cpu,KERNEL_OBJECTS>>"
                 -P "${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake")
