#include "cuda/sm80/attention.h"

#include <algorithm>
#include <bit>
#include <numbers>

#include "base/error.h"
#include "cuda/sm80/plan.h"

namespace quire::cuda::sm80 {
namespace {

constexpr int kDecodeBlocksPerProcessor = 3;  // what the largest variant's shared memory allows

}  // namespace

Plan::Plan(const AttentionDesc& layer, const Batch& batch, int processors, void* workspace)
    : group(layer.heads / layer.kv_heads),
      max_splits(std::max(1, processors * kDecodeBlocksPerProcessor / layer.kv_heads)),
      max_decode(batch.seqs * ceil_div(group, kDecodeRows) + max_splits),
      max_prefill(batch.max_query > 1 ? batch.tokens * group / kPrefillRows + std::min(batch.seqs, batch.tokens / 2)
                                      : 0) {
  const auto place = [&]<class T>(T*& pointer, int64_t count) {
    pointer = workspace ? reinterpret_cast<T*>(static_cast<std::byte*>(workspace) + bytes) : nullptr;
    bytes += round_up(count * int64_t{sizeof(T)}, 256);
  };
  place(counts, 1);
  place(arrivals, int64_t{max_splits} * layer.kv_heads);
  place(partials, int64_t{max_splits} * layer.kv_heads * kDecodeRows);
  place(decode, max_decode);
  place(prefill, max_prefill);
}

AttentionChoice select_attention(const AttentionDesc& layer) {
  if (size_of(layer.dtype) != 2) fail("the GPU runs models in bfloat16 or float16, not in {}", layer.dtype);
  if (layer.cache_dtype != layer.dtype && layer.cache_dtype != DType::e4m3) {
    fail("the cache of a {0} model can be {0} or fp8, not {1}", layer.dtype, layer.cache_dtype);
  }
  if (layer.head_size != 64 && layer.head_size != 128) {
    fail("attention on the GPU takes a head size of 64 or 128, not {}", layer.head_size);
  }
  if (layer.kv_heads <= 0 || layer.heads % layer.kv_heads != 0) {
    fail("{} query heads cannot share {} KV heads evenly", layer.heads, layer.kv_heads);
  }
  if (layer.block_tokens < 16 || layer.block_tokens > 128 || !std::has_single_bit(unsigned(layer.block_tokens))) {
    fail("attention on the GPU takes a block size of 16, 32, 64 or 128, not {}", layer.block_tokens);
  }
  return {.layer = layer, .page_bytes = Pages(layer, nullptr).page_bytes, .kernel = "sm80 tensor-core paged attention"};
}

int64_t attention_workspace(const AttentionDesc& layer, int seqs, int tokens, int processors) {
  return Plan(layer, {.seqs = seqs, .tokens = tokens, .max_query = tokens}, processors, nullptr).bytes;
}

void launch(const PlanAttentionArgs& args, int processors, cudaStream_t stream) {
  launch_plan(Plan(args.layer, args.batch, processors, args.workspace), args.batch, stream);
}

void launch(const AttendArgs& args, int processors, cudaStream_t stream) {
  const AttentionDesc& layer = args.layer;
  const CacheLayer scales = layer.cache_dtype == DType::e4m3 ? args.cache : CacheLayer{};
  const AttendParams params{
      .plan = Plan(layer, args.batch, processors, args.workspace),
      .pages = Pages(layer, args.cache.pages),
      .block_tables = args.tables.blocks,
      .max_blocks = args.tables.max_blocks,
      .heads = layer.heads,
      .kv_heads = layer.kv_heads,
      .q = args.q.data,
      .q_type = layer.dtype,
      .out = args.out.values.data,
      .out_type = args.out.values.dtype,
      .score_scale = args.scale * scales.k_scale * std::numbers::log2e_v<float>,
      .out_scale = scales.v_scale / (args.out.format.kind == ActFormat::fp8_static ? args.out.format.scale : 1),
  };
  launch_prefill(layer, params, stream);
  launch_decode(layer, params, stream);
}

}  // namespace quire::cuda::sm80
