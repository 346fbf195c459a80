foreach(program time_gemm time_layer time_ops)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE quire_cuda)
endforeach()

if(QUIRE_CUDA)
  add_executable(time_attention time_attention.cpp read_bandwidth.cu)
  target_link_libraries(time_attention PRIVATE quire_cuda)
endif()
