#include "cuda/gemm.h"

#include <algorithm>
#include <compare>
#include <map>
#include <span>
#include <vector>

#include "base/error.h"
#include "cuda/cublas.h"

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

  auto operator<=>(const Shape&) const = default;
};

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
struct Gemm::Library {
  Library() { check(cublas().create(&handle), "starting"); }
  ~Library() { destroy(handle); }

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

Gemm::Gemm(Backend& backend, cudaStream_t stream)
    : backend_(backend),
      stream_(stream),
      workspace_(backend.allocate(kWorkspaceBytes)),
      ones_(backend.allocate(kMaxTokens * sizeof(float))),
      library_(std::make_unique<Library>()) {
  backend.upload(ones_.data(), std::vector<float>(kMaxTokens, 1).data(), ones_.bytes());
}

Gemm::~Gemm() = default;

Choice Gemm::select(const LayerDesc& layer, const DeviceInfo& device) {
  const bool fp8 = layer.weights != WeightFormat::wide;
  if (size_of(layer.dtype) != 2) fail("the GPU runs models in bfloat16 or float16, not in {}", layer.dtype);
  if (fp8 != (layer.input.kind != ActFormat::wide)) fail("FP8 weights need FP8 activations, and 16-bit ones 16 bits");
  if (fp8 && device.capability != 90) {
    fail("FP8 weights need a Hopper GPU (H100, H200), but the {} has compute capability {}.{}", device.name,
         device.capability / 10, device.capability % 10);
  }
  const int64_t output_multiple = layer.gated ? 32 : fp8 ? 16 : 1;
  if (layer.inputs % 16 != 0 || layer.outputs % output_multiple != 0) {
    fail("the GPU needs widths that are multiples of 16, but a matrix has {} inputs and {} outputs", layer.inputs,
         layer.gated ? layer.outputs / 2 : layer.outputs);
  }
  return {.layer = layer, .input = layer.input, .kernel = fmt::format("cuBLASLt {}", fp8 ? DType::e4m3 : layer.dtype)};
}

// The parts lie one after another, row-major.
PackedWeight Gemm::pack(const Choice& choice, WeightShard shard) {
  const LayerDesc& layer = choice.layer;
  const bool fp8 = layer.weights != WeightFormat::wide;
  PackedWeight packed{.choice = choice};
  packed.values = backend_.allocate(layer.outputs * layer.inputs * (fp8 ? 1 : size_of(layer.dtype)));
  if (std::ranges::any_of(shard, [](const WeightPart& part) { return static_cast<bool>(part.bias); })) {
    packed.bias = backend_.allocate(layer.outputs * size_of(layer.dtype));
    backend_.fill(packed.bias.data(), 0, packed.bias.bytes());
  }

  int64_t row = 0;
  for (const WeightPart& part : shard) {
    const int64_t rows = part.values.rows;
    QUIRE_CHECK(part.values.cols == layer.inputs && row + rows <= layer.outputs);
    if (!fp8) {
      backend_.upload_as(packed.values.view(layer.dtype, layer.outputs, layer.inputs).slice(row, rows), part.values);
    }
    if (part.bias) backend_.upload_as(packed.bias.view(layer.dtype, layer.outputs, 1).slice(row, rows), part.bias);
    row += rows;
  }
  QUIRE_CHECK(row == layer.outputs);
  if (fp8) pack_fp8(packed, shard);
  return packed;
}

// `scales` gets one float for each output, times a static input scale; or a single float if that serves for all.
void Gemm::pack_fp8(PackedWeight& packed, WeightShard shard) {
  const LayerDesc& layer = packed.choice.layer;
  std::vector<float> scales(layer.outputs);
  int64_t row = 0;
  for (const WeightPart& part : shard) {
    const int64_t rows = part.values.rows;
    const Tensor values = packed.values.view(DType::e4m3, layer.outputs, layer.inputs).slice(row, rows);
    if (part.values.dtype == DType::e4m3) {
      backend_.upload_as(values, part.values);
      for (int64_t i = 0; i < rows; ++i) scales[row + i] = part.scales.at(part.scales.size() == 1 ? 0 : i);
    } else {
      const Buffer staged = backend_.allocate(part.values.bytes() + rows * int64_t{sizeof(float)});
      const Tensor wide = staged.view(part.values.dtype, rows, layer.inputs);
      auto* row_scales = wide.slice(rows, 0).as<float>();
      backend_.upload_as(wide, part.values);
      backend_.quantize(
          {.in = wide, .out = {.values = values, .scales = row_scales, .format = {ActFormat::fp8_token}}});
      backend_.download(&scales[row], row_scales, rows * int64_t{sizeof(float)});
    }
    row += rows;
  }
  if (layer.input.kind == ActFormat::fp8_static) {
    for (float& scale : scales) scale *= layer.input.scale;
    const auto alike = [](std::span<const float> run) { return std::ranges::min(run) == std::ranges::max(run); };
    const size_t half = scales.size() / 2;
    if (alike(scales)) {
      scales.resize(1);
    } else if (layer.gated && layer.dtype == DType::bf16 && packed.bias.bytes() == 0 &&
               alike(std::span(scales).first(half)) && alike(std::span(scales).subspan(half))) {
      packed.up_ratio = scales[half] / scales[0];  // float16 could overflow before the ratio is applied
    }
  }
  packed.scales = backend_.allocate(std::ssize(scales) * int64_t{sizeof(float)});
  backend_.upload(packed.scales.data(), scales.data(), packed.scales.bytes());
}

void Gemm::run(const LinearArgs& args, bool first_scale_only) {
  const PackedWeight& weight = *args.weight;
  const LayerDesc& layer = weight.choice.layer;
  QUIRE_CHECK(args.in.format.kind == layer.input.kind && args.in.values.cols == layer.inputs);
  QUIRE_CHECK(args.out.cols == layer.outputs && args.out.rows == args.in.values.rows);

  for (int64_t first = 0; first < args.out.rows; first += kMaxTokens) {
    const Shape shape{.tokens = std::min(kMaxTokens, args.out.rows - first),
                      .outputs = layer.outputs,
                      .inputs = layer.inputs,
                      .in = args.in.values.dtype,
                      .out = args.out.dtype,
                      .bias = weight.bias.bytes() > 0,
                      .scale_vectors = !first_scale_only && weight.scales.bytes() > int64_t{sizeof(float)}};
    Problem problem(shape);
    if (shape.bias) problem.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, weight.bias.data());
    if (shape.in == DType::e4m3) {
      problem.set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weight.scales.data());
      problem.set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                  layer.input.kind == ActFormat::fp8_token ? args.in.scales + first : ones_.as<float>());
    }
    const float one = 1;
    const float zero = 0;
    void* out = args.out.slice(first, shape.tokens).data;
    check(cublas().matmul(library_->handle, &problem.operation, &one, weight.values.data(), &problem.weights,
                          args.in.values.slice(first, shape.tokens).data, &problem.in, &zero, out, &problem.out, out,
                          &problem.out, &library_->algorithm(shape, problem), workspace_.data(), kWorkspaceBytes,
                          stream_),
          "multiplying matrices");
  }
}

}  // namespace quire::cuda
