#pragma once

#include <cublasLt.h>

namespace quire::cuda {

// The functions of cuBLASLt that Quire calls. The library is opened at run time, so that the binary starts without it.
struct Cublas {
  decltype(&cublasLtCreate) create;
  decltype(&cublasLtDestroy) destroy;
  decltype(&cublasLtGetStatusString) status_string;
  decltype(&cublasLtMatmulDescInit_internal) init_operation;
  decltype(&cublasLtMatmulDescSetAttribute) set_operation;
  decltype(&cublasLtMatrixLayoutInit_internal) init_layout;
  decltype(&cublasLtMatmulPreferenceInit_internal) init_preference;
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference;
  decltype(&cublasLtMatmulAlgoGetHeuristic) heuristic;
  decltype(&cublasLtMatmul) matmul;
};

// Opens the library on first use. Throws Error with the remedy if it is missing.
const Cublas& cublas();

void check(cublasStatus_t status, const char* doing);

}  // namespace quire::cuda
