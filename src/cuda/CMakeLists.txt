if (QUIRE_CUDA)
quire_module(cuda USES backend LIBRARIES CUDA::cudart_static ${CMAKE_DL_LIBS} EXCLUDE "/absent\\.cpp$")
    target_compile_options(quire_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>") else()
        quire_module(cuda USES backend SOURCES absent.cpp) endif()
