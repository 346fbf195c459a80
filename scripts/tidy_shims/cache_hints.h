// nvcc has these loads and stores for all its scalar and vector types; clang 19 has few of them.
#pragma once

template <class T>
__device__ T __ldca(const T* address);
template <class T>
__device__ T __ldcg(const T* address);
template <class T>
__device__ T __ldcs(const T* address);
template <class T>
__device__ void __stcg(T* address, T value);
template <class T>
__device__ void __stcs(T* address, T value);
