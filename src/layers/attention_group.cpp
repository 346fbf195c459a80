#include "layers/attention_group.h"

#include <algorithm>

#include "layers/rope.h"

namespace quire {

AttentionGroup::AttentionGroup(Loader& loader) {
  const ModelConfig& config = loader.checkpoint().config();
  const Precision& precision = loader.precision();
  const AttentionDesc wanted{.heads = config.heads,
                             .kv_heads = config.kv_heads,
                             .head_size = config.head_dim,
                             .dtype = precision.dtype,
                             .cache_dtype = precision.cache_dtype,
                             .block_tokens = precision.block_tokens,
                             .fp8_queries = precision.fp8_queries.value_or(false)};
  shape_ = loader.backend().select(wanted).layer;
  frequencies_ = rope_frequencies(config.rope, config.head_dim);
  device_frequencies_ = loader.backend().uploaded(frequencies_);
}

int AttentionGroup::add(const Backend& backend, const AttentionDesc& layer) {
  const auto kind = std::ranges::find(kinds_, layer, &AttentionChoice::layer) - kinds_.begin();
  if (kind == std::ssize(kinds_)) kinds_.push_back(backend.select(layer));
  kind_of_.push_back(static_cast<int>(kind));
  return layers() - 1;
}

}  // namespace quire
