#include "cuda/experts/experts.h"

#include "base/error.h"

namespace quire::cuda {
namespace {

[[noreturn]] void refuse() { fail("the GPU has no kernel for a mixture of experts: --device cpu runs it"); }

}  // namespace

Experts::Experts(Backend& /*backend*/, cudaStream_t /*stream*/, const Options& /*options*/) {}

Choice Experts::select(const LayerDesc& /*layer*/) const { refuse(); }
PackedWeight Experts::pack(const Choice& /*choice*/, WeightShard /*shard*/) { refuse(); }
void Experts::run(const ExpertsArgs& /*args*/) { refuse(); }

}  // namespace quire::cuda
