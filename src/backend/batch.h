#pragma once

#include <cstdint>
#include <string>

#include "base/dtype.h"
#include "base/math.h"

// The device-side state that ops work on: the row tables, one step's batch and the paged cache. Pointers are to device
// memory.
namespace quire {

struct RowSampling {
  uint64_t seed = 0;
  float temperature = 1;
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  int32_t logprobs = -1;
  int32_t known = 0;  // tokens given at admission; the sampler takes those in place of a draw
};

// What `adjust_logits` does to a row, and the tokens that `sample` is to score. The lists lie in `words`.
struct RowRules {
  struct List {
    int32_t begin = 0;
    int32_t count = 0;
  };
  static constexpr int kWords = 8192;

  int32_t prompt_length = 0;
  int32_t min_length = 0;  // with the prompt
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  int32_t thinking_budget = -1;  // -1 is none
  List allowed;
  List bias_tokens;  // no token twice
  List bias_values;  // floats
  List stop_tokens;
  List bad_tokens;  // the bad words, end to end
  List bad_ends;    // where each word ends in `bad_tokens`; none is empty
  List thinking_start;
  List thinking_end;
  List logprob_tokens;
  int32_t words[kWords];
};

// Each sequence's state, by row. The device holds the truth, so the host can plan a step ahead.
struct RowTables {
  int32_t* tokens = nullptr;        // [rows, max_len]
  int32_t* lengths = nullptr;       // [rows]: tokens whose keys and values are in the cache
  int32_t* blocks = nullptr;        // [rows, max_blocks]; entries past a row's length hold anything
  RowSampling* sampling = nullptr;  // [rows]
  int max_len = 0;
  int max_blocks = 0;
  int block_tokens = 0;
  RowRules* rules = nullptr;  // [rows]; `sample` also takes null, for none
};

// One step's sequences, with their tokens end to end.
//
// `seqs` and `tokens` are bounds, fixed when a graph is captured. The true counts live on the device: a padding
// sequence has no tokens (its entry in `rows` holds anything), and tokens from starts[seqs] on are padding. Ops that
// go by token may compute garbage for padding, NaN included, but it never reaches another token or the cache.
struct Batch {
  int seqs = 0;
  int tokens = 0;
  int max_query = 0;                // bound on the tokens of any one sequence
  const int32_t* rows = nullptr;    // [seqs]
  const int32_t* starts = nullptr;  // [seqs + 1]: each sequence's first token
  // Written by `gather_inputs`, with the value for padding in brackets.
  int32_t* lengths = nullptr;    // [seqs]: with this step's tokens (0)
  int32_t* ids = nullptr;        // [tokens] (0)
  int32_t* positions = nullptr;  // [tokens] (0)
  int64_t* slots = nullptr;      // [tokens]: block * block_tokens + offset in the block (-1)
};

// Causal attention over a paged cache, described without its memory.
struct AttentionDesc {
  int heads = 0;
  int kv_heads = 0;  // divides `heads`
  int head_size = 0;
  DType dtype = DType::bf16;        // the model's type
  DType cache_dtype = DType::bf16;  // `dtype`, E4M3 or E5M2
  int block_tokens = 0;             // given 0, `select` chooses
  int window = 0;                   // if not 0, a token sees only this many positions, its own the last of them
  bool fp8_queries = false;

  DType query_dtype() const { return fp8_queries ? DType::e4m3 : dtype; }
  bool operator==(const AttentionDesc&) const = default;
};

struct AttentionChoice {
  AttentionDesc layer;     // with its block size
  int64_t page_bytes = 0;  // one block of one layer; opaque above the back end
  std::string kernel;      // for the log
};

// One layer's pages: block b starts at b * page_bytes. Slots that nothing has written may hold any bits.
struct CacheLayer {
  void* pages = nullptr;
  float k_scale = 1;  // an FP8 cache holds k / k_scale; a wide one ignores both scales
  float v_scale = 1;
  float q_scale = 1;  // likewise for FP8 queries
};

}  // namespace quire
