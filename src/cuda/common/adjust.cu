// Grammar masks and a request's own rules. They are worked out from the token table at every step, so there is no state
// to rebuild after a preemption.
#include "cuda/common/device.cuh"
#include "cuda/common/kernels.h"

namespace quire::cuda {
namespace {

struct List {
  __device__ int operator[](int i) const { return words[i]; }
  __device__ List part(int begin, int end) const { return {words + begin, end - begin}; }

  // Whether `tail` is the last of this list's first `end` entries.
  __device__ bool has_at(int end, List tail) const {
    if (tail.count > end) return false;
    for (int i = 0; i < tail.count; ++i) {
      if (words[end - tail.count + i] != tail[i]) return false;
    }
    return true;
  }

  // Where the last occurrence of `pattern` ends, or -1. The whole block calls it.
  __device__ int find_last(List pattern) const {
    int found = -1;
    for (int end = threadIdx.x; end <= count; end += kMaxThreads) {
      if (has_at(end, pattern)) found = end;
    }
    return block_reduce(found, Max(), -1);
  }

  const int32_t* words;
  int count;
};

// One block works on one row. Each step ends with a barrier.
class Row {
 public:
  __device__ Row(const AdjustLogitsArgs& args, uint32_t* marks)
      : size_(static_cast<int>(args.logits.cols)),
        raw_(static_cast<const float*>(args.logits.data) + blockIdx.x * args.logits.cols),
        out_(static_cast<float*>(args.adjusted.data) + blockIdx.x * args.logits.cols),
        rules_(args.tables.rules[args.rows[blockIdx.x]]),
        history_{args.tables.tokens + int64_t{args.rows[blockIdx.x]} * args.tables.max_len,
                 args.tables.lengths[args.rows[blockIdx.x]]},
        output_(history_.part(min(rules_.prompt_length, history_.count), history_.count)),
        marks_(marks) {}

  __device__ void copy_allowed() const {
    const bool all = rules_.allowed.count == 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < size_; i += kMaxThreads) out_[i] = all ? raw_[i] : -INFINITY;
    __syncthreads();
    for_distinct(list(rules_.allowed), [&](int token) { out_[token] = raw_[token]; });
  }

  __device__ void add_bias() const {
    const List tokens = list(rules_.bias_tokens);
    const List values = list(rules_.bias_values);
    for (int i = threadIdx.x; i < tokens.count; i += kMaxThreads) out_[tokens[i]] += __int_as_float(values[i]);
    __syncthreads();
  }

  __device__ void penalize() const {
    if (const float penalty = rules_.repetition_penalty; penalty != 1) {
      for_distinct(history_,
                   [&](int token) { out_[token] = out_[token] > 0 ? out_[token] / penalty : out_[token] * penalty; });
    }
    const float presence = rules_.presence_penalty;
    const float frequency = rules_.frequency_penalty;
    if (frequency == 0) {
      if (presence != 0) for_distinct(output_, [&](int token) { out_[token] -= presence; });
      return;
    }
    // The marks' words serve as counters, for a 32nd of the vocabulary at a time.
    const int span = ceil_div(size_, 32);
    for (int first = 0; first < size_; first += span) {
      clear_marks();
      for (int i = threadIdx.x; i < output_.count; i += kMaxThreads) {
        if (const int at = output_[i] - first; at >= 0 && at < span) atomicAdd(&marks_[at], 1);
      }
      __syncthreads();
      for (int at = threadIdx.x; at < span; at += kMaxThreads) {
        if (marks_[at] > 0) out_[first + at] -= frequency * static_cast<float>(marks_[at]) + presence;
      }
    }
    __syncthreads();
  }

  __device__ void ban_bad_words() const {
    const List tokens = list(rules_.bad_tokens);
    const List ends = list(rules_.bad_ends);
    for (int word = threadIdx.x; word < ends.count; word += kMaxThreads) {
      const int last = ends[word] - 1;
      if (output_.has_at(output_.count, tokens.part(word == 0 ? 0 : ends[word - 1], last))) {
        out_[tokens[last]] = -INFINITY;
      }
    }
    __syncthreads();
  }

  __device__ void ban_early_stop() const {
    if (history_.count >= rules_.min_length || rules_.stop_tokens.count == 0) return;
    const List stops = list(rules_.stop_tokens);
    for_distinct(stops, [](int) {});
    bool other = false;
    for (int i = threadIdx.x; i < size_ && !other; i += kMaxThreads) other = !marked(i) && out_[i] > -INFINITY;
    if (__syncthreads_or(other) != 0) for_distinct(stops, [&](int token) { out_[token] = -INFINITY; });
  }

  __device__ void end_thinking() const {
    if (rules_.thinking_budget < 0) return;
    const int start = history_.find_last(list(rules_.thinking_start));
    if (start < 0) return;
    const List thought = history_.part(start, history_.count);
    const List end = list(rules_.thinking_end);
    if (thought.count < rules_.thinking_budget || thought.find_last(end) >= 0) return;

    int begun = end.count - 1;
    while (!thought.has_at(thought.count, end.part(0, begun))) --begun;
    const int forced = end[begun];
    if (raw_[forced] == -INFINITY) return;
    for (int i = threadIdx.x; i < size_; i += kMaxThreads) out_[i] = i == forced ? raw_[i] : -INFINITY;
  }

 private:
  __device__ List list(RowRules::List where) const { return {rules_.words + where.begin, where.count}; }

  __device__ void clear_marks() const {
    for (int i = threadIdx.x; i < ceil_div(size_, 32); i += kMaxThreads) marks_[i] = 0;
    __syncthreads();
  }
  __device__ bool marked(int token) const { return (marks_[token / 32] >> token % 32 & 1) != 0; }
  __device__ bool mark(int token) const {
    return (atomicOr(&marks_[token / 32], 1U << token % 32) >> token % 32 & 1) == 0;
  }

  // Calls `handle` once for each distinct token, and leaves them marked.
  template <class Handle>
  __device__ void for_distinct(List tokens, Handle handle) const {
    if (tokens.count == 0) return;
    clear_marks();
    for (int i = threadIdx.x; i < tokens.count; i += kMaxThreads) {
      if (mark(tokens[i])) handle(tokens[i]);
    }
    __syncthreads();
  }

  int size_;
  const float* raw_;
  float* out_;
  const RowRules& rules_;
  List history_;
  List output_;
  uint32_t* marks_;  // shared: a bit for each token of the vocabulary
};

__global__ void __launch_bounds__(kMaxThreads) adjust_kernel(AdjustLogitsArgs args) {
  extern __shared__ uint32_t bits[];
  const int size = static_cast<int>(args.logits.cols);
  if (const int mask = args.mask_of ? args.mask_of[blockIdx.x] : -1; mask >= 0) {
    const int words = ceil_div(size, 32);
    for (int i = threadIdx.x; i < words; i += kMaxThreads)
      bits[i] = args.masks[int64_t{mask} * words + i];  // over PCIe
    __syncthreads();
    float* logits = static_cast<float*>(args.logits.data) + blockIdx.x * args.logits.cols;
    for (int i = threadIdx.x; i < size; i += kMaxThreads) {
      if ((bits[i / 32] >> i % 32 & 1) == 0) logits[i] = -INFINITY;
    }
    __syncthreads();
  }
  if (!args.adjusted.data) return;

  const Row row(args, bits);
  row.copy_allowed();
  row.add_bias();
  row.penalize();
  row.ban_bad_words();
  row.ban_early_stop();
  row.end_thinking();
}

}  // namespace

void launch(const AdjustLogitsArgs& args, cudaStream_t stream) {
  const Grid grid{dim3(args.logits.rows), kMaxThreads, ceil_div(args.logits.cols, 32) * sizeof(uint32_t)};
  run("launching adjust_logits", adjust_kernel, grid, stream, args);
}

}  // namespace quire::cuda
