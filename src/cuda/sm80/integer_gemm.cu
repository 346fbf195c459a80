// out^T = W in^T for integer weights, on mma.sync. A block stays on its multiprocessor and takes job after job, a piece
// at a time. Each warp multiplies two strips by all the tile's tokens, so no weight is unpacked twice.
#include <algorithm>

#include "cuda/integer/passes.cuh"
#include "cuda/integer/variants.h"

namespace quire::cuda::sm80 {
namespace {

using namespace integer;

constexpr int kWarpStrips = 2;
constexpr int kThreads = kBandStrips / kWarpStrips * kWarp;
constexpr int kTokenVectors = kTokenBytes / 16;
constexpr int kMostGroups = 2;  // in a piece
constexpr int kMostSharedBytes = 99 << 10;

template <DType kType, int kBits, int kWidth>
class Block {
 public:
  static constexpr int kCodeVectors = kBandStrips * 8 * kBits;

  struct Stage {
    uint4 in[kWidth * kTokenVectors];
    uint4 codes[kCodeVectors];
    uint32_t scales[kMostGroups * kBandPairs];
    uint16_t zeros[kMostGroups * kBandPairs];
  };

  static constexpr int kStages = std::min<int>(8, kMostSharedBytes / sizeof(Stage));
  static_assert(kStages >= 2);

  __device__ Block(const Product& product, const Schedule& schedule, Stage* stages)
      : product_(product), schedule_(schedule), stages_(stages) {}

  __device__ void run(const Job& job) const {
    Sums sums = {};
    product_.layout.group_of(kPiecePlaces - 1) > 0 ? add_pieces<true>(sums, job) : add_pieces<false>(sums, job);
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i) write_strip<kType>(product_, schedule_, job, first_strip() + i, sums[i]);
  }

 private:
  using Sums = float[kWarpStrips][kWidth / kOctet][4];

  // Where a tile's operands start. It is worked out once a job: with few tokens, addresses rival the unpacking.
  struct Source {
    const uint4* codes;  // the thread's
    uint32_t pair;
    int token;  // the thread's
  };

  __device__ static int first_strip() { return static_cast<int>(threadIdx.x / kWarp) * kWarpStrips; }

  // The first rounds only fetch. Their barrier also ends the last job's reads.
  template <bool kManyGroups>
  __device__ void add_pieces(Sums& sums, const Job& job) const {
    const Layout& layout = product_.layout;
    const Corner corner = schedule_.corner(job.tile);
    const Source source{static_cast<const uint4*>(product_.values) + layout.codes_at(0, corner.band, 0) + threadIdx.x,
                        static_cast<uint32_t>(layout.pairs_at(0, corner.band, 0)),
                        corner.token + static_cast<int>(threadIdx.x / kTokenVectors)};
    int stage = 0;
#pragma unroll 1
    for (int ahead = job.begin; ahead < job.end + kStages - 1; ++ahead) {
      await_copies<kStages - 2>();
      __syncthreads();
      if (ahead < job.end) fetch<kManyGroups>(source, ahead, stages_[stage]);
      commit_copies();
      stage = stage + 1 == kStages ? 0 : stage + 1;
      if (ahead < job.begin + kStages - 1) continue;
      const Stage& oldest = stages_[stage];
      const StepWeights<kType, kBits, kManyGroups> weights{oldest.codes, oldest.scales, oldest.zeros,
                                                           product_.zeros != nullptr, layout.group_shift};
      multiply_by_warp<1>(sums, weights, first_strip(), shared_address(oldest.in));
    }
  }

  template <bool kManyGroups>
  __device__ void fetch(const Source& source, uint32_t piece, Stage& to) const {
    const uint32_t thread = threadIdx.x;
    const uint4* codes = source.codes + uint64_t{piece} * kCodeVectors;
#pragma unroll
    for (int first = 0; first < kCodeVectors; first += kThreads) {
      copy_async(shared_address(to.codes + first + thread), codes + first, true);
    }

    constexpr int kPairs = (kManyGroups ? kMostGroups : 1) * kBandPairs;
    const uint32_t pair = source.pair + product_.layout.group_of(piece * kPiecePlaces) * kBandPairs;
    const auto copy = [&]<class T>(T* own, const T* all) {
      const uint32_t first = thread * (16 / sizeof(T));
      if (all && first < kPairs) copy_async(shared_address(own + first), all + (pair + first), true);
    };
    copy(to.scales, product_.scales);
    copy(to.zeros, product_.zeros);

    constexpr int kPassTokens = kThreads / kTokenVectors;
    if (kWidth < kPassTokens && thread >= kWidth * kTokenVectors) return;
    const uint32_t row_vectors = static_cast<uint32_t>(product_.layout.inputs) / kVec;
    const uint32_t column = piece * kTokenVectors + thread % kTokenVectors;
    const uint32_t place = shared_address(to.in + (thread ^ thread / kTokenVectors % kOctet));
#pragma unroll
    for (int first = 0; first < kWidth; first += kPassTokens) {
      const bool valid = source.token + first < product_.tokens && column < row_vectors;
      const uint32_t from = valid ? (source.token + first) * row_vectors + column : 0;
      copy_async(place + first * kTokenBytes, static_cast<const uint4*>(product_.in) + from, valid);
    }
  }

  const Product& product_;
  const Schedule& schedule_;
  Stage* stages_;
};

template <class B>
__global__ void __launch_bounds__(kThreads, 1)
    integer_gemm_kernel(const __grid_constant__ Product product, const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(128) uint4 integer_shared[];
  const B block(product, schedule, reinterpret_cast<B::Stage*>(integer_shared));
#pragma unroll 1
  for (int number = 0; const Job job = schedule.job(blockIdx.x, number); ++number) block.run(job);
}

}  // namespace

void launch(const Product& product, const Plan& plan, cudaStream_t stream) {
  launch_variant<kSm80Tiles.size()>(product, plan.tile, [&]<DType kType, int kBits, size_t kTile>() {
    using B = Block<kType, kBits, kSm80Tiles[kTile].width>;
    constexpr int kBytes = B::kStages * sizeof(typename B::Stage);
    allow_shared_bytes<integer_gemm_kernel<B>, kBytes>();
    run("multiplying by integer weights", integer_gemm_kernel<B>, {dim3(plan.schedule.blocks), kThreads, kBytes},
        stream, product, plan.schedule);
  });
  launch_merge(product, plan.schedule, stream);
}

void launch(const Reorder& reorder, cudaStream_t stream) { launch_reorder(reorder, stream); }

}  // namespace quire::cuda::sm80
