#include "cuda/integer/integer_gemm.h"

#include "base/error.h"

namespace quire::cuda {
namespace {

[[noreturn]] void refuse() { fail("the GPU has no kernel for a layer with integer weights: --device cpu runs it"); }

}  // namespace

IntegerGemm::IntegerGemm(Backend& /*backend*/, cudaStream_t /*stream*/, const Options& /*options*/) {}

Choice IntegerGemm::select(const LayerDesc& /*layer*/) const { refuse(); }
PackedWeight IntegerGemm::pack(const Choice& /*choice*/, WeightShard /*shard*/) { refuse(); }
void IntegerGemm::run(const LinearArgs& /*args*/) { refuse(); }
bool IntegerGemm::try_fused(const GatedLinearArgs& /*args*/) { refuse(); }

}  // namespace quire::cuda
