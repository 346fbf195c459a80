#include "selftest/attention_batches.h"

namespace quire::test {

AttentionDesc layer(DType dtype, bool fp8, int heads, int kv_heads, int head_size, int block_tokens) {
  return {heads, kv_heads, head_size, dtype, fp8 ? DType::e4m3 : dtype, block_tokens};
}

std::vector<AttentionDesc> layers(const Backend& backend, DType dtype) {
  if (!backend.info().gpu) {
    return {
        {2, 1, 64, dtype, dtype, 16}, {2, 1, 64, dtype, DType::e4m3, 32, 0, true}, {1, 1, 80, dtype, DType::e5m2, 16}};
  }
  // The two types share their kernels' code, so each takes half.
  std::vector<AttentionDesc> result = {{6, 2, 64, dtype, dtype, 16},
                                       {8, 2, 128, dtype, DType::e4m3, 32},
                                       {2, 1, 256, dtype, DType::e5m2, 64},
                                       {4, 1, 128, dtype, DType::e4m3, 16, 0, true}};
  if (dtype == DType::f16) {
    result = {{4, 1, 128, dtype, dtype, 128},
              {3, 1, 80, dtype, DType::e4m3, 16, 0, true},
              {5, 1, 96, dtype, dtype, 32, 0, true},
              {3, 1, 64, dtype, DType::e5m2, 64}};
  }
  return result;
}

std::vector<AttentionDesc> every_layer(const Backend& backend, DType dtype) {
  std::vector<AttentionDesc> result;
  for (size_t size = 0; size < kHeadSizes.size(); ++size) {
    for (size_t types = 0; types < 6; ++types) {
      const AttentionDesc desc = {.heads = 4,
                                  .kv_heads = 2,
                                  .head_size = kHeadSizes[size],
                                  .dtype = dtype,
                                  .cache_dtype = cache_types(dtype)[types / 2],
                                  .block_tokens = kBlockSizes[(size + types) % kBlockSizes.size()],
                                  .fp8_queries = types % 2 == 1};
      if (backend.info().gpu || types == size + 1) result.push_back(desc);
    }
  }
  return result;
}

std::vector<Shape> decodes(const std::vector<int>& lengths, int query) {
  std::vector<Shape> shapes;
  shapes.reserve(lengths.size());
  for (const int length : lengths) shapes.push_back({length - 1, query});
  return shapes;
}

void run(Backend& backend, const std::string& what, const PagedOptions& options, const std::vector<Shape>& shapes,
         int more_seqs, int more_tokens) {
  std::vector<int> capacities(shapes.size());
  std::vector<Work> context;
  std::vector<Work> work;
  int row = static_cast<int>(shapes.size());
  for (const auto [cached, query] : shapes) {
    capacities[--row] = cached + query;
    if (cached > 0) context.push_back({row, cached});
    work.push_back({row, query});
  }
  PagedModel model(backend, options, capacities);
  model.store(context);
  model.run(what, work, more_seqs, more_tokens);
}

}  // namespace quire::test
