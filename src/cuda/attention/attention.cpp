#include "cuda/attention/attention.h"

#include <algorithm>
#include <bit>
#include <numbers>

#include "base/error.h"
#include "cuda/attention/plan.h"

namespace quire::cuda {
namespace {

constexpr int kDecodeBlocksPerProcessor = 3;  // what the largest variant's shared memory allows

}  // namespace

Plan::Plan(const AttentionDesc& layer, const Batch& batch, int processors, void* workspace)
    : group(layer.heads / layer.kv_heads),
      max_workers(std::max(1, processors * kDecodeBlocksPerProcessor / layer.kv_heads)),
      max_prefill(batch.max_query > 1 ? batch.tokens * group / kPrefillRows + std::min(batch.seqs, batch.tokens / 2)
                                      : 0) {
  const auto place = [&]<class T>(T*& pointer, int64_t count) {
    pointer = workspace ? reinterpret_cast<T*>(static_cast<std::byte*>(workspace) + bytes) : nullptr;
    bytes += round_up(count * int64_t{sizeof(T)}, 256);
  };
  place(counts, 1);
  const int64_t splits = int64_t{2} * max_workers * layer.kv_heads;
  place(arrivals, splits);
  place(partials, splits * kDecodeRows);
  place(decode, max_workers + batch.seqs * ceil_div(group, kDecodeRows));
  place(prefill, max_prefill);
}

AttentionChoice Attention::select(const AttentionDesc& layer) const {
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
  return {.layer = layer,
          .page_bytes = Pages(layer, nullptr).page_bytes,
          .kernel = fmt::format("paged attention, {} prefill and sm80 decode", sm90_ ? "sm90" : "sm80")};
}

int64_t Attention::workspace(const AttentionDesc& layer, int seqs, int tokens) const {
  return Plan(layer, {.seqs = seqs, .tokens = tokens, .max_query = tokens}, processors_, nullptr).bytes;
}

void Attention::plan(const PlanAttentionArgs& args) const {
  launch_plan(Plan(args.layer, args.batch, processors_, args.workspace), args.batch, stream_);
}

void Attention::attend(const AttendArgs& args) const {
  const AttentionDesc& layer = args.layer;
  const CacheLayer scales = layer.cache_dtype == DType::e4m3 ? args.cache : CacheLayer{};
  const AttendParams params{
      .plan = Plan(layer, args.batch, processors_, args.workspace),
      .pages = Pages(layer, args.cache.pages),
      .block_tables = args.tables.blocks,
      .max_blocks = args.tables.max_blocks,
      .heads = layer.heads,
      .kv_heads = layer.kv_heads,
      .head_size = layer.head_size,
      .q = args.q.data,
      .q_type = layer.dtype,
      .out = args.out.values.data,
      .out_type = args.out.values.dtype,
      .score_scale = args.scale * scales.k_scale * std::numbers::log2e_v<float>,
      .out_scale = scales.v_scale / (args.out.format.kind == ActFormat::fp8_static ? args.out.format.scale : 1),
  };
  sm90_ ? sm90::launch_prefill(layer, params, processors_, stream_) : sm80::launch_prefill(layer, params, stream_);
  sm80::launch_decode(layer, params, stream_);
}

}  // namespace quire::cuda
