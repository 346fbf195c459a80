add_executable(time_ops time_ops.cpp)
target_link_libraries(time_ops PRIVATE quire_cuda)
