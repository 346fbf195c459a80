#include "cuda/gemm/choice.h"

#include <string>

#include "base/error.h"

namespace quire::cuda {
namespace {

void check_layer(const LayerDesc& layer) {
  if (layer.int8_input.kind != Int8Input::none) fail("a layer with INT8 inputs needs integer weights");
  const bool fp8 = layer.weights != WeightFormat::wide;
  if (size_of(layer.dtype) != 2) fail("the GPU runs models in bfloat16 or float16, not in {}", layer.dtype);
  if (!fp8 && layer.input.kind != ActFormat::wide) fail("FP8 activations need FP8 weights, not {} ones", layer.dtype);
  const int64_t output_multiple = layer.gated ? 32 : fp8 ? 16 : 1;
  if (layer.inputs <= 0 || layer.inputs % 16 != 0 || layer.outputs % output_multiple != 0) {
    fail("the GPU needs widths that are multiples of 16, but a matrix has {} inputs and {} outputs", layer.inputs,
         layer.gated ? layer.outputs / 2 : layer.outputs);
  }
}

ActFormat input_for(const LayerDesc& layer, KernelTier tier) {
  if (tier != KernelTier::sm90 || layer.input.kind == ActFormat::wide) return {};
  return layer.weights == WeightFormat::fp8_block ? ActFormat{ActFormat::fp8_group} : layer.input;
}

std::string kernel_name(const Choice& choice, KernelTier tier) {
  const LayerDesc& layer = choice.layer;
  const GemmKernel kernel = kernel_of(choice);
  if (kernel == GemmKernel::blocks) return fmt::format("sm90 block-scaled {}", DType::e4m3);
  if (kernel == GemmKernel::widening) return fmt::format("sm80 {} widened to {}", DType::e4m3, layer.dtype);
  return fmt::format("{} {}", tier == KernelTier::sm90 ? "sm90 dense" : "cuBLASLt",
                     layer.weights == WeightFormat::wide ? layer.dtype : DType::e4m3);
}

}  // namespace

Choice choose_gemm(const LayerDesc& layer, KernelTier tier) {
  check_layer(layer);
  Choice choice{.layer = layer, .input = input_for(layer, tier)};
  choice.kernel = kernel_name(choice, tier);
  return choice;
}

GemmKernel kernel_of(const Choice& choice) {
  if (choice.layer.weights == WeightFormat::wide) return GemmKernel::dense;
  if (choice.input.kind == ActFormat::wide) return GemmKernel::widening;
  return choice.input.kind == ActFormat::fp8_group ? GemmKernel::blocks : GemmKernel::dense;
}

}  // namespace quire::cuda
