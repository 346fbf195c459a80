if(NOT QUIRE_CUDA)
  quire_module(cuda USES backend SOURCES absent.cpp)
  return()
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
quire_module(cuda USES backend LIBRARIES CUDA::cudart_static ${CMAKE_DL_LIBS} EXCLUDE "/(absent\\.cpp|sm90/.*)$")

# Hopper's own instructions compile for no other generation.
file(GLOB sm90_sources CONFIGURE_DEPENDS sm90/*.cu)
add_library(quire_cuda_sm90 OBJECT ${sm90_sources})
set_target_properties(quire_cuda_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_include_directories(quire_cuda_sm90 PRIVATE "${PROJECT_BINARY_DIR}/visible/cuda")
target_link_libraries(quire_cuda_sm90 PRIVATE quire_backend)
target_sources(quire_cuda PRIVATE $<TARGET_OBJECTS:quire_cuda_sm90>)
