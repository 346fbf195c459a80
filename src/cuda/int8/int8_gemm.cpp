#include "cuda/int8/int8_gemm.h"

#include "base/error.h"

namespace quire::cuda {
namespace {

[[noreturn]] void refuse() { fail("the GPU has no kernel for a layer with INT8 inputs: --device cpu runs it"); }

}  // namespace

Int8Gemm::Int8Gemm(Backend& /*backend*/, cudaStream_t /*stream*/, const Options& /*options*/) {}

Choice Int8Gemm::select(const LayerDesc& /*layer*/) const { refuse(); }
PackedWeight Int8Gemm::pack(const Choice& /*choice*/, WeightShard /*shard*/) { refuse(); }
void Int8Gemm::run(const LinearArgs& /*args*/) { refuse(); }
bool Int8Gemm::try_fused(const GatedLinearArgs& /*args*/) { refuse(); }

}  // namespace quire::cuda
