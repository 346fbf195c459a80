#pragma once

#include <string>
#include <vector>

#include "selftest/paged_model.h"

// The layers and batches that the op suite's attention and RoPE cases share.
namespace quire::test {

// With a 16-bit or an E4M3 cache.
AttentionDesc layer(DType dtype, bool fp8, int heads, int kv_heads, int head_size, int block_tokens);

// A few layers that between them have each cache type and FP8 queries and, on a GPU, each head size and block size
// in one model type or the other.
std::vector<AttentionDesc> layers(const Backend& backend, DType dtype);

// Each head size with each cache and query type on a GPU, which has a kernel for each; on the CPU, with one.
std::vector<AttentionDesc> every_layer(const Backend& backend, DType dtype);

std::vector<Shape> decodes(const std::vector<int>& lengths, int query = 1);

// One batch on top of cached context. Its sequences are in the reverse order of their rows.
void run(Backend& backend, const std::string& what, const PagedOptions& options, const std::vector<Shape>& shapes,
         int more_seqs = 0, int more_tokens = 0);

}  // namespace quire::test
