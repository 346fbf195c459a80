#include "cuda/gemm/library.h"

#include <algorithm>
#include <compare>
#include <map>
#include <vector>

#include "base/error.h"
#include "cuda/cublas.h"
#include "cuda/sm90/dense_gemm.h"

namespace quire::cuda {
namespace {

constexpr int64_t kWorkspaceBytes = 32 << 20;  // what NVIDIA advises for Hopper
constexpr int64_t kMaxTokens = 1 << 16;        // of one call; more are split

// All that cuBLASLt's choice of kernel depends on.
struct Shape {
  int64_t tokens, outputs, inputs;
  DType in, out;
  bool bias;
  bool scale_vectors;  // a scale for each output and each token, not one for each matrix
  bool fast_sums;      // FP8 sums stay in the tensor cores

  auto operator<=>(const Shape&) const = default;
};

bool has_scale_vectors(const PackedWeight& weight) { return weight.scales.bytes() > 0 && !weight.one_scale; }

bool sums_are_short(const LayerDesc& layer) {
  return layer.weights == WeightFormat::wide || layer.inputs <= sm90::kShortSum;
}

cudaDataType_t cuda_type(DType type) {
  switch (type) {
    case DType::f16: return CUDA_R_16F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::e4m3: return CUDA_R_8F_E4M3;
    default: return CUDA_R_32F;
  }
}

// cuBLASLt is column-major, so it computes out^T = W in^T: A is the weights, transposed, and B the tokens.
struct Problem {
  explicit Problem(const Shape& shape) {
    const auto lay_out = [](cublasLtMatrixLayoutOpaque_t& layout, DType type, int64_t rows, int64_t cols) {
      check(cublas().init_layout(&layout, sizeof layout, cuda_type(type), rows, cols, rows), "describing a matrix");
    };
    lay_out(weights, shape.in, shape.inputs, shape.outputs);
    lay_out(in, shape.in, shape.inputs, shape.tokens);
    lay_out(out, shape.out, shape.outputs, shape.tokens);
    check(cublas().init_operation(&operation, sizeof operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
          "describing a product");
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (shape.bias) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    if (shape.fast_sums) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
    if (shape.scale_vectors) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    }
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check(cublas().set_operation(&operation, attribute, static_cast<const void*>(&value), sizeof(T)),
          "describing a product");
  }

  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t weights{}, in{}, out{};
};

}  // namespace

// The handle, and the kernel that it chose for each shape so far.
struct LibraryGemm::Session {
  Session() { check(cublas().create(&handle), "starting"); }
  ~Session() { destroy(handle); }

  const cublasLtMatmulAlgo_t& algorithm(const Shape& shape, Problem& problem) {
    if (const auto known = algorithms.find(shape); known != algorithms.end()) return known->second;

    cublasLtMatmulPreferenceOpaque_t preference{};
    check(cublas().init_preference(&preference, sizeof preference), "choosing a kernel");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublas().set_preference(&preference, attribute, &value, sizeof value), "choosing a kernel");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    const uint32_t out_alignment = shape.outputs * size_of(shape.out) % 16 == 0 ? 16 : size_of(shape.out);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t{16});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out_alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_alignment);

    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const auto status = cublas().heuristic(handle, &problem.operation, &problem.weights, &problem.in, &problem.out,
                                           &problem.out, &preference, 1, &best, &found);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0) {
      fail("cuBLASLt has no kernel for {} tokens times a {} x {} {} matrix ({})", shape.tokens, shape.outputs,
           shape.inputs, shape.in, cublas().status_string(status));
    }
    return algorithms[shape] = best.algo;
  }

  decltype(&cublasLtDestroy) destroy = cublas().destroy;
  cublasLtHandle_t handle = nullptr;
  std::map<Shape, cublasLtMatmulAlgo_t> algorithms;
};

LibraryGemm::LibraryGemm(Backend& backend, cudaStream_t stream)
    : stream_(stream),
      workspace_(backend.allocate(kWorkspaceBytes)),
      ones_(backend.uploaded(std::vector<float>(kMaxTokens, 1))),
      session_(std::make_unique<Session>()) {}

LibraryGemm::~LibraryGemm() = default;

// Its tiles fit any number of tokens, but it does not start early. It is slow with few tokens and a vector of scales.
double LibraryGemm::estimate(const LinearArgs& args) {
  constexpr double kLaunch = 5;
  constexpr int kLeastTokens = 200;  // fewer take as long
  const double rate = has_scale_vectors(*args.weight)             ? 0.62e9
                      : sums_are_short(args.weight->choice.layer) ? 0.76e9
                                                                  : 0.69e9;
  const auto tokens = static_cast<double>(std::max<int64_t>(args.out.rows, kLeastTokens));
  return (has_scale_vectors(*args.weight) ? 3 : 1) * kLaunch +
         tokens * static_cast<double>(args.weight->values.bytes()) / rate;
}

void LibraryGemm::run(const LinearArgs& args) {
  const PackedWeight& weight = *args.weight;
  const LayerDesc& layer = weight.choice.layer;

  for (int64_t first = 0; first < args.out.rows; first += kMaxTokens) {
    const Shape shape{.tokens = std::min(kMaxTokens, args.out.rows - first),
                      .outputs = layer.outputs,
                      .inputs = layer.inputs,
                      .in = args.in.values.dtype,
                      .out = args.out.dtype,
                      .bias = weight.bias.bytes() > 0,
                      .scale_vectors = has_scale_vectors(weight),
                      .fast_sums = layer.weights != WeightFormat::wide && sums_are_short(layer)};
    Problem problem(shape);
    if (shape.bias) problem.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, weight.bias.data());
    if (shape.in == DType::e4m3) {
      problem.set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weight.scales.data());
      problem.set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                  args.in.format.kind == ActFormat::fp8_token ? args.in.scales + first : ones_.as<float>());
    }
    const float one = 1;
    const float zero = 0;
    void* out = args.out.slice(first, shape.tokens).data;
    check(cublas().matmul(session_->handle, &problem.operation, &one, weight.values.data(), &problem.weights,
                          args.in.values.slice(first, shape.tokens).data, &problem.in, &zero, out, &problem.out, out,
                          &problem.out, &session_->algorithm(shape, problem), workspace_.data(), kWorkspaceBytes,
                          stream_),
          "multiplying matrices");
  }
}

}  // namespace quire::cuda
