foreach(program time_gemm time_ops)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE quire_cuda)
endforeach()
