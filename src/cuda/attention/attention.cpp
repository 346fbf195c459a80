#include "cuda/attention/attention.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numbers>
#include <utility>

#include "base/error.h"

namespace quire::cuda {
namespace {

constexpr int kDefaultBlockTokens = 64;
constexpr int kSharingRounds = 8;  // what a pass over shared keys costs each worker beyond the keys themselves

static_assert(std::max(sm80::kPrefillKeys, sm90::kPrefillKeys) - 1 <= AttendArgs::kInvariantOverreach);

// Bounds the items of the sequences that have at least `least` tokens.
int count_prefill(const Batch& batch, int group, int least) {
  return batch.max_query < std::max(least, 2)
             ? 0
             : batch.tokens * group / kPrefillRows + std::min(batch.seqs, batch.tokens / least);
}

}  // namespace

Plan::Plan(const AttentionDesc& layer, const Batch& batch, const PlanRules& rules, void* workspace)
    : group(layer.heads / layer.kv_heads),
      kv_heads(layer.kv_heads),
      window(layer.window > 0 ? std::min(layer.window, kNoWindow) : kNoWindow),
      invariant(rules.invariant),
      decode_rows(std::min(kDecodeRows, (invariant ? 1 : kDecodeTokens) * group)),
      max_workers(std::max(1, rules.processors * decode_blocks(layer.head_size) / kv_heads)),
      max_splits(std::min(32, 256 / decode_rows)),
      max_members(invariant || window != kNoWindow || 2 * group > kDecodeRows ? 0 : std::min(batch.seqs, kMaxMembers)),
      min_saving(rules.always_share ? 0 : kSharingRounds * max_workers),
      max_prefill(count_prefill(batch, group, invariant ? 1 : kDecodeTokens + 1)),
      prefill_step(invariant ? rules.prefill_keys : layer.block_tokens),
      // At most a worker's first and last items are splits. Members have partial results even if they are not split.
      max_partials(2 * max_workers * decode_rows * (invariant ? max_splits : 1) +
                   (max_members > 1 ? max_workers * kDecodeRows + 2 * max_members * group : 0)) {
  const auto place = [&]<class T>(T*& pointer, int64_t count) {
    pointer = workspace ? reinterpret_cast<T*>(static_cast<std::byte*>(workspace) + bytes) : nullptr;
    bytes += round_up(count * int64_t{sizeof(T)}, 256);
  };
  const int64_t followers = invariant ? int64_t{std::min(batch.tokens, batch.seqs * kDecodeTokens)} *
                                            ceil_div(group, kDecodeRows) * max_splits
                                      : batch.seqs * ceil_div(kDecodeTokens * group, kDecodeRows) + max_members / 2;
  place(counts, 1);
  place(arrivals, int64_t{kMaxMembers + 2 * max_workers} * kv_heads);
  place(partials, int64_t{max_partials} * kv_heads * (padded_size(layer.head_size) + 4) * int64_t{sizeof(float)});
  place(members, max_members);
  place(decode, int64_t{2} * max_workers + followers);
  place(prefill, max_prefill);
}

Attention::Attention(const DeviceInfo& device, const Options& options, cudaStream_t stream)
    : sm90_(device.tier == KernelTier::sm90),
      rules_{.processors = device.processors,
             .prefill_keys = sm90_ ? sm90::kPrefillKeys : sm80::kPrefillKeys,
             .invariant = options.batch_invariant,
             .always_share = options.always_share},
      short_sums_(options.short_sums),
      stream_(stream) {}

AttentionChoice Attention::select(AttentionDesc layer) const {
  if (size_of(layer.dtype) != 2) fail("the GPU runs models in bfloat16 or float16, not in {}", layer.dtype);
  if (layer.cache_dtype != layer.dtype && !is_fp8(layer.cache_dtype)) {
    fail("the cache of a {0} model can be {0} or fp8, not {1}", layer.dtype, layer.cache_dtype);
  }
  if (std::ranges::count(std::array{64, 80, 96, 128, 256}, layer.head_size) == 0) {
    fail("attention on the GPU takes a head size of 64, 80, 96, 128 or 256, not {}", layer.head_size);
  }
  if (layer.kv_heads <= 0 || layer.heads <= 0 || layer.heads % layer.kv_heads != 0) {
    fail("{} query heads cannot share {} KV heads evenly", layer.heads, layer.kv_heads);
  }
  if (layer.window < 0) fail("a sliding window cannot be {} tokens long", layer.window);
  if (layer.block_tokens == 0) layer.block_tokens = kDefaultBlockTokens;
  if (layer.block_tokens < 16 || layer.block_tokens > 128 || !std::has_single_bit(unsigned(layer.block_tokens))) {
    fail("attention on the GPU takes a block size of 16, 32, 64 or 128, not {}", layer.block_tokens);
  }
  if (!is_compiled(padded_size(layer.head_size), layer.cache_dtype)) {
    fail("this build has no attention for heads of {} with a {} cache: build it without QUIRE_ONE_VARIANT",
         layer.head_size, layer.cache_dtype);
  }
  return {.layer = layer,
          .page_bytes = Pages(layer, nullptr).page_bytes,
          .kernel = fmt::format("{} paged attention with {} products", sm90_ ? "sm90" : "sm80",
                                multiplies_fp8(layer) ? "FP8" : "16-bit")};
}

// A head of 64 would be padded, and so gain nothing. One of 256 leaves no registers for a second set of sums.
bool Attention::multiplies_fp8(const AttentionDesc& layer) const {
  return sm90_ && layer.fp8_queries && is_fp8(layer.cache_dtype) && padded_size(layer.head_size) == 128;
}

int64_t Attention::workspace(const AttentionDesc& layer, int seqs, int tokens) const {
  return Plan(layer, {.seqs = seqs, .tokens = tokens, .max_query = tokens}, rules_, nullptr).bytes;
}

void Attention::plan(const PlanAttentionArgs& args) {
  just_planned_ = true;
  launch_plan(Plan(args.layer, args.batch, rules_, args.workspace), args.batch, args.tables, Pages(args.layer, nullptr),
              stream_);
}

void Attention::attend(const AttendArgs& args) {
  const AttentionDesc& layer = args.layer;
  const ActFormat format = args.out.format;
  const CacheLayer scales = is_fp8(layer.cache_dtype) ? args.cache : CacheLayer{};
  const float scale = args.scale * scales.k_scale * (layer.fp8_queries ? args.cache.q_scale : 1);
  const AttendParams params{
      .plan = Plan(layer, args.batch, rules_, args.workspace),
      .pages = Pages(layer, args.cache.pages),
      .block_tables = args.tables.blocks,
      .max_blocks = args.tables.max_blocks,
      .heads = layer.heads,
      .head_size = layer.head_size,
      .q = args.q.data,
      .q_type = layer.query_dtype(),
      .out = args.out.values.data,
      .out_type = args.out.values.dtype,
      .out_scales = format.kind == ActFormat::fp8_group ? args.out.scales : nullptr,
      .sinks = args.sinks,
      .cap_scale = args.soft_cap != 0 ? scale / args.soft_cap : 0,
      .score_scale = (args.soft_cap != 0 ? args.soft_cap : scale) * std::numbers::log2e_v<float>,
      .out_scale = scales.v_scale / (format.kind == ActFormat::fp8_static ? format.scale : 1),
  };
  if (!sm90_) {
    sm80::launch_prefill(layer, params, stream_);
    return sm80::launch_decode(layer, params, stream_);
  }
  multiplies_fp8(layer) ? sm90::launch_fp8_prefill(layer, params, rules_.processors, short_sums_, stream_)
                        : sm90::launch_prefill(layer, params, rules_.processors, stream_);
  sm90::launch_decode(layer, params, !std::exchange(just_planned_, false), stream_);
}

}  // namespace quire::cuda
