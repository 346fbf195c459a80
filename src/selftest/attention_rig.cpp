#include "selftest/attention_rig.h"

#include <algorithm>

#include "base/error.h"
#include "selftest/device.h"

namespace quire::test {

void* AttentionRig::reserve(Buffer& buffer, int64_t bytes, bool host) {
  bytes = std::max<int64_t>(bytes, 1);
  if (buffer.bytes() < bytes || (exact_ && !host && buffer.bytes() > bytes)) {
    buffer = {};
    buffer = host ? backend_.allocate_host(bytes) : backend_.allocate(bytes);
  }
  return buffer.data();
}

template <class T>
T* AttentionRig::upload(Buffer& buffer, const std::vector<T>& values) {
  const int64_t bytes = std::ssize(values) * sizeof(T);
  backend_.upload(reserve(buffer, bytes), values.data(), bytes);
  return buffer.as<T>();
}

void AttentionRig::load(const AttentionData& data) {
  data_ = &data;
  const AttentionDesc& layer = data.problem().layer;
  const int64_t rows = data.cached_tokens() + data.new_tokens() + AttentionData::kPadding;
  qkv_ = {nullptr, layer.dtype, rows, int64_t{layer.heads + 2 * layer.kv_heads} * layer.head_size};
  qkv_.data = reserve(memory_.qkv, qkv_.bytes());
  backend_.upload(qkv_.data, data.qkv().data(), qkv_.bytes());
  q_ = {nullptr, layer.query_dtype(), rows, int64_t{layer.heads} * layer.head_size};
  q_.data = reserve(memory_.q, q_.bytes());
  upload(memory_.frequencies, std::vector<float>(layer.head_size / 2));
  if (data.problem().sinks) upload(memory_.sinks, data.scoring().sinks);

  cached_lengths_.clear();
  tables_.max_len = 0;
  for (const auto [cached, query] : data.problem().shapes) {
    cached_lengths_.insert(cached_lengths_.begin(), cached);  // rows are in the reverse order of sequences
    tables_.max_len = std::max(tables_.max_len, cached + query + 1);
  }
  tables_.tokens = upload(memory_.tokens, std::vector<int32_t>(cached_lengths_.size() * tables_.max_len));
  tables_.sampling = upload(memory_.sampling, std::vector<RowSampling>(cached_lengths_.size()));
  make_steps();
}

void AttentionRig::make_steps() {
  const Problem& problem = data_->problem();
  std::vector<std::vector<int>> counts(2);  // for each step, each sequence's tokens
  for (const auto [cached, query] : problem.shapes) {
    counts[0].push_back(cached);
    counts[1].push_back(query);
  }
  if (problem.chunk > 0) {
    QUIRE_CHECK(problem.shapes.size() == 1);
    counts.pop_back();
    for (int left = data_->new_tokens(); left > 0; left -= problem.chunk) {
      counts.push_back({std::min(left, problem.chunk)});
    }
  }

  // Every step has a padding sequence, and the last has padding tokens.
  const int seqs = static_cast<int>(problem.shapes.size()) + 1;
  const int64_t list_words = round_up(seqs + 1, 4);
  const int64_t most_tokens = std::max(data_->cached_tokens(), data_->new_tokens() + AttentionData::kPadding);
  std::vector<int32_t> lists(counts.size() * 2 * list_words, kWildIndex);
  const auto* device_lists = static_cast<int32_t*>(reserve(memory_.lists, std::ssize(lists) * 4));
  steps_.clear();
  int first = 0;
  for (const std::vector<int>& step : counts) {
    const int64_t rows = std::ssize(steps_) * 2 * list_words;
    const int64_t starts = rows + list_words;
    Batch batch = {.seqs = seqs,
                   .rows = device_lists + rows,
                   .starts = device_lists + starts,
                   .lengths = static_cast<int32_t*>(reserve(memory_.batch_lengths, int64_t{seqs} * 4)),
                   .ids = static_cast<int32_t*>(reserve(memory_.ids, most_tokens * 4)),
                   .positions = static_cast<int32_t*>(reserve(memory_.positions, most_tokens * 4)),
                   .slots = static_cast<int64_t*>(reserve(memory_.slots, most_tokens * 8))};
    int live = 0;
    for (int sequence = 0; sequence < std::ssize(step); ++sequence) {
      if (step[sequence] == 0) continue;
      lists[rows + live] = seqs - 2 - sequence;
      lists[starts + live++] = batch.tokens;
      batch.tokens += step[sequence];
      batch.max_query = std::max(batch.max_query, step[sequence]);
    }
    std::fill_n(&lists[starts + live], seqs + 1 - live, batch.tokens);
    steps_.push_back({batch, first});
    first += batch.tokens;
  }
  steps_.back().batch.tokens += AttentionData::kPadding;
  upload(memory_.lists, lists);
}

void AttentionRig::store(const Step& step) const {
  backend_.gather_inputs({tables_, step.batch});
  backend_.rope_store({.layer = layer_,
                       .batch = step.batch,
                       .qkv = qkv_.slice(step.first, step.batch.tokens),
                       .frequencies = memory_.frequencies.as<float>(),
                       .cache = cache_,
                       .q = q_.slice(step.first, step.batch.tokens)});
}

void AttentionRig::expect_written(const std::byte* page, int64_t bytes) const {
  std::vector<uint8_t> copy(bytes);
  backend_.download(copy.data(), page, bytes);
  if (std::ranges::count(copy, kPoison) == bytes) fail("rope_store did not write to the page that it was given");
}

void AttentionRig::place(const AttentionChoice& choice, int64_t unused_bytes) {
  layer_ = choice.layer;
  results_used_ = 0;
  const std::vector<Shape>& shapes = data_->problem().shapes;
  const int64_t rows = std::ssize(shapes);
  tables_.block_tokens = layer_.block_tokens;
  tables_.max_blocks = ceil_div(tables_.max_len, layer_.block_tokens);

  int count = 1;  // the one left over stays NaN
  for (const auto [cached, query] : shapes) count += ceil_div(cached + query, layer_.block_tokens);
  const std::vector<int32_t> order = Random().permutation(count);
  const auto first_block = static_cast<int32_t>(ceil_div(unused_bytes, choice.page_bytes));
  auto* pool = static_cast<std::byte*>(reserve(memory_.pool, (first_block + count) * choice.page_bytes));
  backend_.fill(pool + first_block * choice.page_bytes, kPoison, count * choice.page_bytes);
  cache_.pages = pool;

  std::vector<int32_t> blocks(rows * tables_.max_blocks, kWildIndex);
  auto next = order.begin();
  for (int64_t row = 0; row < rows; ++row) {
    const auto [cached, query] = shapes[rows - 1 - row];
    std::generate_n(&blocks[row * tables_.max_blocks], ceil_div(cached + query, layer_.block_tokens),
                    [&] { return first_block + *next++; });
  }
  tables_.blocks = upload(memory_.blocks, blocks);
  tables_.lengths = upload(memory_.lengths, std::vector<int32_t>(rows));
  if (steps_[0].batch.tokens > 0) store(steps_[0]);
  // If writes and reads wrapped around alike, the result would be right.
  if (unused_bytes > 0 && cached_lengths_[0] > 0)
    expect_written(pool + blocks[0] * choice.page_bytes, choice.page_bytes);

  for (int64_t row = 0; layer_.window > 0 && row < rows; ++row) {
    const int behind = std::max(0, cached_lengths_[row] + 1 - layer_.window) / layer_.block_tokens;
    std::fill_n(&blocks[row * tables_.max_blocks], behind, first_block + *next);
  }
  upload(memory_.blocks, blocks);

  int most_tokens = 0;
  for (size_t i = 1; i < steps_.size(); ++i) most_tokens = std::max(most_tokens, steps_[i].batch.tokens);
  const int64_t bytes = backend_.attention_workspace(layer_, steps_[0].batch.seqs, most_tokens);
  backend_.fill(reserve(memory_.workspace, bytes), 0, bytes);
}

Output AttentionRig::run(ActFormat format, bool graph) {
  const int cached = data_->cached_tokens();
  const int64_t rows = q_.rows - cached;
  const bool wide = format.kind == ActFormat::wide;
  const int64_t runs = format.kind == ActFormat::fp8_group   ? ceil_div(q_.cols, kScaleGroup)
                       : format.kind == ActFormat::fp8_token ? 1
                                                             : 0;
  const auto poisoned = [&](Buffer& buffer, DType type, int64_t cols) {
    Tensor tensor{nullptr, type, rows, cols};
    if (cols == 0) return tensor;
    tensor.data = reserve(buffer, tensor.bytes());
    backend_.fill(tensor.data, kPoison, tensor.bytes());
    return tensor;
  };
  const Tensor values = poisoned(memory_.out, wide ? layer_.dtype : DType::e4m3, q_.cols);
  const Tensor scratch = poisoned(memory_.wide, layer_.dtype, wide ? 0 : q_.cols);
  const Tensor scales = poisoned(memory_.scales, DType::f32, runs);
  backend_.fill(q_.slice(cached, rows).data, kPoison, rows * q_.row_bytes());
  upload(memory_.lengths, cached_lengths_);

  const auto enqueue = [&] {
    for (const Step& step : std::span(steps_).subspan(1)) {
      const auto part = [&](const Tensor& all) {
        return all ? all.slice(step.first - cached, step.batch.tokens) : Tensor();
      };
      store(step);
      backend_.plan_attention({layer_, step.batch, tables_, memory_.workspace.data()});
      backend_.attend({.layer = layer_,
                       .batch = step.batch,
                       .tables = tables_,
                       .q = q_.slice(step.first, step.batch.tokens),
                       .scale = data_->scoring().scale,
                       .soft_cap = data_->scoring().soft_cap,
                       .sinks = data_->problem().sinks ? memory_.sinks.as<float>() : nullptr,
                       .cache = cache_,
                       .workspace = memory_.workspace.data(),
                       .out = {part(values), part(scales).as<float>(), part(scratch), format}});
    }
  };
  const Graph replay = graph ? backend_.capture(enqueue) : Graph(enqueue);
  replay();

  const auto fetch = [&](Tensor tensor) {
    if (!tensor) return tensor;
    if (results_used_ == memory_.results.size()) memory_.results.emplace_back();
    void* host = reserve(memory_.results[results_used_++], tensor.bytes(), true);
    backend_.download(host, tensor.data, tensor.bytes());
    tensor.data = host;
    return tensor;
  };
  return {fetch(values), fetch(scales).as<float>(), format};
}

}  // namespace quire::test
