#pragma once

#include <cstdint>

#include "cuda/attention/task.cuh"

// A warp's online softmax, on scores as the tensor cores leave them.
//
// In an array [tile][group][4], lane 4g + t holds columns 2t and 2t + 1 of each group of 8, for rows g and g + 8 of
// each tile of 16: its two `half`s. A lane's rows are numbered 2 * tile + half.
namespace quire::cuda {

inline constexpr float kNoScore = -1e30F;  // finite, so that a row that has seen no key makes no NaN

// `kMath` is the type that the weights will be multiplied in.
template <int kTiles, DType kMath>
class Softmax {
 public:
  __device__ Softmax(const Task& task, int first_row)
      : params_(task.params),
        last_key_(task.item.end_key - 1),
        clear_begin_(task.position(first_row + 16 * kTiles - 1) - params_.plan.window + 1),
        clear_end_(min(task.position(first_row), last_key_) + 1) {
#pragma unroll
    for (int row = 0; row < 2 * kTiles; ++row) {
      top_[row] = kNoScore;
      position_[row] = task.position(first_row + 8 * row + threadIdx.x % kWarp / 4);
    }
  }

  // Turns the scores of the keys from `first` into weights.
  template <int kGroups>
  __device__ void weigh(int first, float (&scores)[kTiles][kGroups][4]) {
    constexpr float kLift = 8;  // weights go up to 2^8, not 1, so that small ones survive float16 and FP8
    // Float16 has the range and the bits to let a top lag, which spares nearly every `rescale`.
    constexpr float kSlack = kMath == DType::f16 ? 6 : 0;
    const auto at = [&](int row, int i) -> float& { return scores[row / 2][i / 2][row % 2 * 2 + i % 2]; };
    if (params_.cap_scale != 0) {
      // The hardware's own tanh is good to 11 bits, which a cap of 50 would turn into an error of 2% in a weight.
      const float doubled = params_.cap_scale * (2 * std::numbers::log2e_v<float>);
#pragma unroll
      for (int i = 0; i < 4 * kTiles * kGroups; ++i) {
        float& score = at(i / (2 * kGroups), i % (2 * kGroups));
        score = 1 - __fdividef(2, 1 + fast_exp2(score * doubled));
      }
    }
    if (first < clear_begin_ || first + 8 * kGroups > clear_end_) {
#pragma unroll
      for (int row = 0; row < 2 * kTiles; ++row) {
        const int own = first + 2 * static_cast<int>(threadIdx.x % 4);
        const int last = min(position_[row], last_key_) - own;
        const int before = position_[row] - params_.plan.window - own;
#pragma unroll
        for (int i = 0; i < 2 * kGroups; ++i) {
          if (const int key = i / 2 * 8 + i % 2; key > last || key <= before) at(row, i) = -INFINITY;
        }
      }
    }
#pragma unroll
    for (int row = 0; row < 2 * kTiles; ++row) {
      float chains[4] = {at(row, 0), at(row, 1), at(row, 2), at(row, 3)};  // a single one would wait on each result
#pragma unroll
      for (int i = 4; i < 2 * kGroups; ++i) chains[i % 4] = fmaxf(chains[i % 4], at(row, i));
      const float largest = fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3]));
      const float wanted = lane_reduce(largest, Max(), 4) * params_.score_scale - kLift;
      const float top = wanted > top_[row] + kSlack ? wanted : top_[row];
      decay_[row] = fast_exp2(top_[row] - top);
      top_[row] = top;
      weight_[row] *= decay_[row];
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles * kGroups; ++i) {
      const int row = i / (4 * kGroups) * 2 + i % 4 / 2;
      float& score = scores[row / 2][i / 4 % kGroups][i % 4];
      weight_[row] += score = fast_exp2(score * params_.score_scale - top_[row]);
    }
  }

  // Brings sums that were made before the last `weigh` to its scale.
  template <int kGroups>
  __device__ void rescale(float (&sums)[kTiles][kGroups][4]) const {
    bool moved = false;
#pragma unroll
    for (const float decay : decay_) moved |= decay != 1;
    if (!__any_sync(kAllLanes, moved)) return;
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
#pragma unroll
      for (auto& sum : sums[i / 4]) sum[i % 4] *= decay_[i / 2];
    }
  }

  __device__ float decay(int row) const { return decay_[row]; }  // the factor that `rescale` applies
  __device__ float top(int row) const { return top_[row]; }
  // All lanes must call it together.
  __device__ float weight(int row) const { return lane_reduce(weight_[row], Sum(), 4); }

 private:
  const AttendParams& params_;
  int last_key_;
  int clear_begin_;  // every row sees the keys between these two
  int clear_end_;
  int position_[2 * kTiles];
  float top_[2 * kTiles];
  float decay_[2 * kTiles];
  float weight_[2 * kTiles] = {};  // this lane's share
};

// The weights of 16 keys as the left operand of a product.
__device__ inline uint4 pack_weights(const float (&low)[4], const float (&high)[4], DType type) {
  return {pack_pair(low[0], low[1], type), pack_pair(low[2], low[3], type), pack_pair(high[0], high[1], type),
          pack_pair(high[2], high[3], type)};
}

}  // namespace quire::cuda
