#include "app/memory_budget.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "base/error.h"
#include "base/log.h"

namespace quire {
namespace {

// Left free whatever the flags say: a GPU library still loads a kernel now and then.
constexpr int64_t kHeadroom = 512 << 20;
constexpr double kCpuUtilization = 0.92;
// The host's memory has other users, and the prefix cache would touch all of the pool in time.
constexpr int64_t kCpuDefaultCache = int64_t{4} << 30;
constexpr int64_t kMostBlocks = std::numeric_limits<int>::max();

void log_room(const MemoryFacts& facts, int64_t blocks, int model_len) {
  const int block_tokens = facts.groups.front().block_tokens;
  int64_t tokens = blocks * block_tokens;
  double contexts = static_cast<double>(tokens) / model_len;
  if (const std::optional<int> window = facts.groups.back().window) {
    // Only one sequence at a time is in the middle of its prompt.
    const int64_t prefilling = context_blocks(facts.groups, model_len, facts.step_tokens);
    const int64_t decoding = context_blocks(facts.groups, model_len, 1);
    contexts = 1 + static_cast<double>(blocks - prefilling) / static_cast<double>(decoding);
    tokens = std::llround(contexts * model_len);
    const auto sliding = std::ranges::count(facts.groups, window, &CacheSpec::window);
    log::info(
        "Cache groups: {} keeping the last {} tokens, {} keeping all; a context takes {} blocks, and {} in prefill",
        sliding, *window, std::ssize(facts.groups) - sliding, decoding, prefilling);
  }
  log::info("KV cache: {} tokens in {} blocks of {}, enough for {:.1f} contexts of {} tokens", tokens, blocks,
            block_tokens, contexts, model_len);
}

}  // namespace

CacheSize size_cache(const MemoryFacts& facts, const ModelOptions& options) {
  const MemoryUse& use = facts.use;
  const double utilization = options.gpu_memory_utilization.value_or(facts.gpu ? 1.0 : kCpuUtilization);
  const auto share = static_cast<int64_t>(utilization * static_cast<double>(use.total));
  // Other processes' memory is no part of Quire's share, but it is not free either.
  const int64_t within_share = share - use.allocated - use.runtime - facts.graphs;
  const int64_t within_free = std::max<int64_t>(use.free - facts.graphs - kHeadroom, 0);
  const auto blocks_for = [&](int length) { return context_blocks(facts.groups, length, facts.step_tokens); };
  const auto longest_in = [&](int64_t blocks) { return context_tokens(facts.groups, blocks, facts.step_tokens); };
  const int64_t context_bytes = blocks_for(facts.model_len) * facts.block_bytes;
  const bool shorten = options.max_model_len == ModelOptions::kLongestThatFits;

  int64_t room = std::clamp<int64_t>(within_share, 0, within_free);  // what the flags let the cache have
  int64_t bytes = room;
  std::string limit =
      within_free < within_share ? "the free memory" : fmt::format("--gpu-memory-utilization {}", utilization);
  if (options.num_gpu_blocks_override || options.kv_cache_memory_bytes) {
    room = bytes = options.num_gpu_blocks_override ? *options.num_gpu_blocks_override * facts.block_bytes
                                                   : *options.kv_cache_memory_bytes;
    limit = options.num_gpu_blocks_override ? "--num-gpu-blocks-override" : "--kv-cache-memory-bytes";
  } else if (const auto& work = options.cache_for; work && !options.gpu_memory_utilization) {
    const int64_t blocks = int64_t{work->sequences} * blocks_for(work->tokens);
    bytes = std::max(std::min(blocks, kMostBlocks) * facts.block_bytes, shorten ? 0 : context_bytes);
    limit = "the batch";
  } else if (!facts.gpu && !options.gpu_memory_utilization && bytes > std::max(kCpuDefaultCache, context_bytes)) {
    bytes = std::max(kCpuDefaultCache, context_bytes);
    limit = "the CPU's default";
  }

  const int64_t blocks = std::min(bytes / facts.block_bytes, kMostBlocks);
  const int64_t tokens = longest_in(blocks);
  const std::string budget = fmt::format(
      "Memory budget: {} in all, {} free; weights {}, activations and tables {}, graphs {}, runtime {}; "
      "KV cache {} (set by {})",
      log::bytes(use.total), log::bytes(use.free), log::bytes(facts.weights), log::bytes(use.allocated - facts.weights),
      log::bytes(facts.graphs), log::bytes(use.runtime), log::bytes(blocks * facts.block_bytes), limit);

  if (bytes > within_free) {
    // If every layer has a window, the cache may set no bound.
    const int64_t longest = longest_in(within_free / facts.block_bytes);
    fail("the KV cache does not fit: at most {} is free for it, so the longest context that fits is {} tokens. {}",
         log::bytes(within_free), longest > std::numeric_limits<int>::max() ? facts.model_limit : longest, budget);
  }
  if (tokens == 0 || (tokens < facts.model_len && !shorten)) {
    fail(
        "too little memory: a context of {} tokens needs {} of KV cache, and the longest context that fits is {} "
        "tokens. {}. Lower --max-model-len{}, use --kv-cache-dtype fp8, or allow more memory",
        facts.model_len, log::bytes(context_bytes), tokens, budget,
        facts.groups.back().window ? " or --max-num-batched-tokens" : "");
  }
  const int model_len = static_cast<int>(std::min<int64_t>(facts.model_len, tokens));
  log::info("{}", budget);
  log_room(facts, blocks, model_len);
  log::info("The longest context that fits is {} tokens; the model allows {}",
            std::min(longest_in(room / facts.block_bytes), int64_t{facts.model_limit}), facts.model_limit);
  return {.blocks = static_cast<int>(blocks), .model_len = model_len};
}

}  // namespace quire
