#include "cuda/cublas.h"

#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "base/error.h"

namespace quire::cuda {
namespace {

constexpr const char* kLibrary = "libcublasLt.so.13";

void* open_library() {
  if (void* library = dlopen(kLibrary, RTLD_LAZY)) return library;
  const std::string reason = dlerror();
  const char* home = std::getenv("CUDA_HOME");
  const std::string path = fmt::format("{}/lib64/{}", home ? home : "/usr/local/cuda", kLibrary);
  if (void* library = dlopen(path.c_str(), RTLD_LAZY)) return library;
  fail("the GPU needs cuBLAS 13 ({}): install it, add its folder to LD_LIBRARY_PATH, or pass --device cpu", reason);
}

Cublas load() {
  void* library = open_library();
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (!function) fail("{} lacks the function {}", kLibrary, name);
  };
  Cublas api{};
  find(api.create, "cublasLtCreate");
  find(api.destroy, "cublasLtDestroy");
  find(api.status_string, "cublasLtGetStatusString");
  find(api.init_operation, "cublasLtMatmulDescInit_internal");
  find(api.set_operation, "cublasLtMatmulDescSetAttribute");
  find(api.init_layout, "cublasLtMatrixLayoutInit_internal");
  find(api.init_preference, "cublasLtMatmulPreferenceInit_internal");
  find(api.set_preference, "cublasLtMatmulPreferenceSetAttribute");
  find(api.heuristic, "cublasLtMatmulAlgoGetHeuristic");
  find(api.matmul, "cublasLtMatmul");
  return api;
}

}  // namespace

const Cublas& cublas() {
  static const Cublas api = load();
  return api;
}

void check(cublasStatus_t status, const char* doing) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed while {}: {}", doing, cublas().status_string(status));
}

}  // namespace quire::cuda
