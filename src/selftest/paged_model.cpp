#include "selftest/paged_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace quire::test {
namespace {

constexpr float kEps = 0.05F;  // large enough to show if it is left out

std::vector<float> as_floats(const Matrix& matrix) { return {matrix.values.begin(), matrix.values.end()}; }

}  // namespace

PagedModel::PagedModel(Backend& backend, const PagedOptions& options, const std::vector<int>& capacities)
    : device_(backend),
      options_(options),
      layer_(backend.select(options.layer).layer),
      page_bytes_(backend.select(layer_).page_bytes),
      kv_width_(int64_t{layer_.kv_heads} * layer_.head_size),
      q_width_(int64_t{layer_.heads} * layer_.head_size),
      scoring_{static_cast<float>(options.sharpness / std::sqrt(layer_.head_size)), options.soft_cap},
      frequencies_((options.rotated != 0 ? options.rotated : layer_.head_size) / 2),
      key_offsets_(1, kv_width_),
      sequences_(capacities.size()) {
  for (int i = 0; options.rotate && i < std::ssize(frequencies_); ++i) {
    frequencies_[i] = std::pow(10000.0F, -2.0F * static_cast<float>(i) / static_cast<float>(layer_.head_size));
  }
  rope_ = {.layer = layer_, .frequencies = device_.array(frequencies_), .eps = kEps, .mix = options.mix};
  rope_.rotated = options.rotated;
  rope_.q_gain = options.q_gain;
  if (options.norm) {
    q_norm_ = random_.matrix(1, layer_.head_size, DType::f32, 0.2, 1.1);
    k_norm_ = random_.matrix(1, layer_.head_size, DType::f32, 0.15, 0.9);
    rope_.q_norm = device_.array(as_floats(q_norm_));
    rope_.k_norm = device_.array(as_floats(k_norm_));
  }
  Random apart;  // so that these options leave the tokens as they are
  if (options.key_offsets) {
    key_offsets_ = apart.matrix(1, kv_width_, DType::f32);
    rope_.key_offsets = device_.array(as_floats(key_offsets_));
  }
  if (options.sinks) {
    scoring_.sinks = as_floats(apart.matrix(1, layer_.heads, DType::f32, 1, *options.sinks));
    sinks_ = device_.array(scoring_.sinks);
  }

  for (const int capacity : capacities) block_count_ += ceil_div(capacity, layer_.block_tokens);
  std::vector<int32_t> order = random_.permutation(block_count_);
  // Stray writes tend to land in slot 0, so a live sequence has it.
  std::iter_swap(order.begin(), std::ranges::find(order, 0));
  auto next = order.begin();
  for (size_t row = 0; row < capacities.size(); ++row) {
    sequences_[row].keys.values.reserve(capacities[row] * kv_width_);
    sequences_[row].values.values.reserve(capacities[row] * kv_width_);
    for (int at = 0; at < capacities[row]; at += layer_.block_tokens) {
      sequences_[row].blocks.push_back(options.first_block + *next++);
    }
  }
  pool_ = backend.allocate((1 + options.first_block + block_count_) * page_bytes_);
  backend.fill(pool_.as<std::byte>() + options.first_block * page_bytes_, kPoison, (1 + block_count_) * page_bytes_);
  rope_.cache = {pool_.as<std::byte>() + page_bytes_, options.k_scale, options.v_scale, options.q_scale};

  const int64_t rows = std::ssize(capacities);
  tables_.max_len = std::ranges::max(capacities) + 1;
  tables_.max_blocks = ceil_div(tables_.max_len, layer_.block_tokens);
  tables_.block_tokens = layer_.block_tokens;
  tables_.tokens = device_.array(std::vector<int32_t>(rows * tables_.max_len));
  tables_.lengths = device_.array(std::vector<int32_t>(rows));
  tables_.blocks = device_.array(std::vector<int32_t>(rows * tables_.max_blocks, kWildIndex));
  tables_.sampling = device_.array(std::vector<RowSampling>(rows));
  if (options.prompt_lengths.empty()) return;
  std::vector<RowRules> rules(rows);
  for (int64_t row = 0; row < rows; ++row) rules[row].prompt_length = options.prompt_lengths[row];
  tables_.rules = device_.array(rules);
}

std::string PagedModel::label(const std::string& what) const {
  return fmt::format("{} [{}]", what, describe(layer_, scoring_));
}

void PagedModel::skip_to(int row, int position) {
  sequences_[row].skipped = position;
  device_.write(tables_.lengths + row, {position});
}

void PagedModel::share(int row, int from, int blocks) {
  Sequence& sequence = sequences_[row];
  const Sequence& source = sequences_[from];
  const int tokens = blocks * layer_.block_tokens;
  QUIRE_CHECK(sequence.length() == 0 && tokens <= source.keys.rows);
  std::copy_n(source.blocks.begin(), blocks, sequence.blocks.begin());
  for (const auto half : {&Sequence::keys, &Sequence::values}) {
    (sequence.*half).resize(tokens, kv_width_);
    std::copy_n((source.*half).values.begin(), tokens * kv_width_, (sequence.*half).values.begin());
  }
  device_.write(tables_.lengths + row, {tokens});
}

Matrix PagedModel::draw(int row, int position, int tokens, int64_t cols, DType type, double deviation) {
  if (!tables_.rules) return random_.matrix(tokens, cols, type, deviation);
  Matrix result(tokens, cols);
  const int64_t first = position * cols;
  const uint64_t seed = 2 * row + (type == DType::f32 ? 1 : 0) + (cols << 32);
  for (int64_t i = 0; i < std::ssize(result.values); ++i) result.values[i] = deviation * bell(seed, first + i);
  round_all(result.values, type);
  return result;
}

Matrix PagedModel::extend(const Work& work) {
  Sequence& sequence = sequences_[work.row];
  const bool fp8 = is_fp8(layer_.cache_dtype);
  const auto cache = [&](Row values, float scale) { round_all(values, layer_.cache_dtype, fp8 ? scale : 1); };
  const bool steer = options_.on_grid && fp8;

  Matrix inputs = draw(work.row, sequence.length(), work.tokens, 2 * kv_width_, layer_.dtype, options_.norm ? 0.5 : 1);
  const int64_t first = sequence.keys.rows;
  sequence.keys.resize(first + work.tokens, kv_width_);
  sequence.values.resize(first + work.tokens, kv_width_);
  in_parallel(work.tokens, [&](int64_t token) {
    const int position = sequence.skipped + static_cast<int>(first + token);
    for (int64_t start = 0; start < kv_width_; start += layer_.head_size) {
      const auto shift = [&](Row key, double sign) {
        for (size_t i = 0; i < key.size(); ++i) key[i] += sign * key_offsets_.values[start + i];
      };
      const auto store_key = [&](Row key) {
        const double divisor = rms_norm(key, k_norm_.values, kEps);
        rotate(key, frequencies_, position);
        shift(key, -1);
        if (options_.mix) mix(key);
        cache(key, options_.k_scale);
        return divisor;
      };
      const Row input = inputs[token].subspan(start, layer_.head_size);
      if (steer) {
        const double divisor = store_key(input);
        if (options_.mix) mix(input);
        shift(input, 1);
        rotate(input, frequencies_, -position);
        undo_rms_norm(input, k_norm_.values, divisor);
        round_all(input, layer_.dtype);
      }
      const Row key = sequence.keys[first + token].subspan(start, layer_.head_size);
      std::ranges::copy(input, key.begin());
      store_key(key);
    }

    const Row input = inputs[token].subspan(kv_width_);
    if (work.nan_values) std::ranges::fill(input, kNan);
    if (steer) {
      cache(input, options_.v_scale);
      round_all(input, layer_.dtype);
    }
    const Row values = sequence.values[first + token];
    std::ranges::copy(input, values.begin());
    cache(values, options_.v_scale);
  });
  return inputs;
}

PagedModel::Step PagedModel::make_store_step(const std::vector<Work>& work, int more_seqs, int more_tokens) {
  Step step;
  Batch& batch = step.batch;
  batch = {.seqs = static_cast<int>(work.size()) + more_seqs, .tokens = more_tokens};
  for (const Work& item : work) {
    batch.tokens += item.tokens;
    batch.max_query = std::max(batch.max_query, item.tokens);
  }
  const auto indices = [&](int count) { return device_.array(std::vector<int32_t>(count, kWildIndex)); };
  batch.rows = step.rows = indices(batch.seqs);
  batch.starts = step.starts = indices(batch.seqs + 1);
  batch.lengths = indices(batch.seqs);
  batch.ids = indices(batch.tokens);
  batch.positions = indices(batch.tokens);
  batch.slots = device_.array(std::vector<int64_t>(batch.tokens, kWildIndex));
  step.qkv = {nullptr, layer_.dtype, batch.tokens, q_width_ + 2 * kv_width_};
  step.qkv.data = device_.filled(step.qkv.bytes());
  step.q = device_.output(batch.tokens, q_width_, layer_.query_dtype());
  return step;
}

PagedModel::Step PagedModel::make_step(const std::vector<Work>& work, int more_seqs, int more_tokens) {
  Step step = make_store_step(work, more_seqs, more_tokens);
  step.workspace = device_.filled(device_->attention_workspace(layer_, step.batch.seqs, step.batch.tokens), 0);
  for (const ActFormat format : kOutputFormats) {
    step.outs.push_back(device_.output(step.batch.tokens, q_width_, layer_.dtype, format));
  }
  return step;
}

void PagedModel::load_batch(const Step& step, const std::vector<Work>& work) {
  std::vector<int32_t> rows;
  std::vector<int32_t> starts = {0};
  for (const Work& item : work) {
    rows.push_back(item.row);
    starts.push_back(starts.back() + item.tokens);
    const Sequence& sequence = sequences_[item.row];
    const auto granted = sequence.blocks.begin() + ceil_div(sequence.length() + item.tokens, layer_.block_tokens);
    device_.write(tables_.blocks + int64_t{item.row} * tables_.max_blocks,
                  std::vector(sequence.blocks.begin(), granted));
  }
  // A padding sequence may name any row, a live one included.
  while (std::ssize(rows) < step.batch.seqs) rows.push_back(rows.size() % 2 == 0 ? kWildIndex : 0);
  starts.resize(step.batch.seqs + 1, starts.back());
  device_.write(step.rows, rows);
  device_.write(step.starts, starts);
}

void PagedModel::release_blocks(int row) {
  if (layer_.window == 0) return;
  const int kept = layer_.window + (tables_.rules ? AttendArgs::kInvariantOverreach : 0);
  Sequence& sequence = sequences_[row];
  for (; (sequence.released + 1) * layer_.block_tokens <= sequence.length() + 1 - kept; ++sequence.released) {
    device_->fill(static_cast<std::byte*>(rope_.cache.pages) + sequence.blocks[sequence.released] * page_bytes_,
                  kPoison, page_bytes_);
  }
}

void PagedModel::store(const std::vector<Work>& work) {
  if (work.empty()) return;
  const Step step = make_store_step(work, 0, 0);
  load_batch(step, work);
  std::vector<std::byte> qkv(step.qkv.bytes());
  int64_t first = 0;
  for (const Work& item : work) {
    const Matrix inputs = extend(item);
    in_parallel(item.tokens, [&](int64_t token) {
      const std::vector<std::byte> bytes = encode(inputs[token], layer_.dtype);
      std::copy_backward(bytes.begin(), bytes.end(), qkv.begin() + (first + token + 1) * step.qkv.row_bytes());
    });
    first += item.tokens;
  }
  device_.write(step.qkv.as<std::byte>(), qkv);
  enqueue_store(step);
}

void PagedModel::load(const Step& step, const std::vector<Work>& work) {
  load_batch(step, work);
  loaded_ = work;
  expected_q_ = {};
  Matrix qkv(step.qkv.rows, step.qkv.cols, kNan);
  for (const Work& item : work) {
    release_blocks(item.row);
    const int first = sequences_[item.row].length();
    const Matrix inputs = extend(item);
    Matrix queries = draw(item.row, first, item.tokens, q_width_, DType::f32, 1);
    in_parallel(item.tokens, [&](int64_t token) {
      const int position = first + static_cast<int>(token);
      const Row input = qkv[expected_q_.rows + token];
      std::ranges::copy(inputs[token], input.begin() + q_width_);
      for (int64_t head = 0; head < layer_.heads; ++head) {
        const Row query = queries[token].subspan(head * layer_.head_size, layer_.head_size);
        lean(query, inputs[token].subspan(head / (layer_.heads / layer_.kv_heads) * layer_.head_size), position);
        round_all(query, layer_.dtype);
        std::ranges::copy(query, input.begin() + head * layer_.head_size);
        rms_norm(query, q_norm_.values, kEps);
        rotate(query, frequencies_, position);
        for (double& value : query.first(options_.rotated)) value *= options_.q_gain;
        if (options_.mix) mix(query);
      }
    });
    expected_q_.append(queries);
  }
  device_.write(step.qkv, qkv);
  device_.poison(step.q);
  for (const Activation& out : step.outs) device_.poison(out.values);
}

void PagedModel::enqueue_store(const Step& step) const {
  device_->gather_inputs({tables_, step.batch});
  RopeStoreArgs args = rope_;
  args.batch = step.batch;
  args.qkv = step.qkv;
  args.q = step.q;
  device_->rope_store(args);
}

void PagedModel::enqueue(const Step& step) const {
  enqueue_store(step);
  device_->plan_attention({layer_, step.batch, tables_, step.workspace});
  for (const Activation& out : step.outs) {
    device_->attend({layer_, step.batch, tables_, step.q, scoring_.scale, scoring_.soft_cap, sinks_, rope_.cache,
                     step.workspace, out});
  }
}

void PagedModel::expect_queries(const std::string& what, const Step& step) const {
  const ActFormat format = layer_.fp8_queries ? ActFormat{ActFormat::fp8_static, options_.q_scale} : ActFormat{};
  device_.expect(label(what) + " q", {.values = step.q, .format = format}, expected_q_, tolerance(layer_.dtype),
                 layer_.head_size);
}

void PagedModel::expect_results(const std::string& what, const Step& step) const {
  expect_queries(what, step);
  const Matrix stored = device_.read(step.q);
  const double q_scale = layer_.fp8_queries ? options_.q_scale : 1;
  Matrix want;
  std::string batch;
  for (const Work& item : loaded_) {
    const Sequence& sequence = sequences_[item.row];
    if (batch.size() < 100) batch += fmt::format(" {}+{}", sequence.length() - item.tokens, item.tokens);
    Matrix queries(item.tokens, q_width_);
    const ConstRow own = ConstRow(stored.values).subspan(want.rows * q_width_, queries.values.size());
    std::ranges::transform(own, queries.values.begin(), [&](double value) { return value * q_scale; });
    std::vector<Place> places(item.tokens);
    for (int token = 0; token < item.tokens; ++token) places[token].position = sequence.length() - item.tokens + token;
    want.append(attend(layer_, scoring_, queries, places, sequence.keys, sequence.values));
  }
  // With FP8 queries a GPU may round the probabilities to E4M3, and one of them can make up a head's whole result.
  const double allowed =
      layer_.fp8_queries && device_->info().gpu ? 0x1p-4 : std::min(0.01, 4 * tolerance(layer_.dtype));
  for (const Activation& out : step.outs) {
    const auto name =
        fmt::format("{} cached+new{} of {} seqs, {}", label(what), batch, loaded_.size(), describe(out.format));
    // The other formats would only repeat a failure.
    if (!device_.expect(name, out, want, allowed, layer_.head_size)) return;
  }
}

void PagedModel::expect_pages(const std::string& what) const {
  std::vector<bool> used(1 + block_count_);
  for (const Sequence& sequence : sequences_) {
    for (int at = std::max(sequence.skipped, sequence.released * layer_.block_tokens); at < sequence.length(); ++at) {
      used[1 + sequence.blocks[at / layer_.block_tokens] - options_.first_block] = true;
    }
  }
  const std::vector<uint8_t> untouched(page_bytes_, kPoison);
  const auto pages =
      device_.read(pool_.as<uint8_t>() + options_.first_block * page_bytes_, std::ssize(used) * page_bytes_);
  for (int page = 0; page <= block_count_; ++page) {
    if (std::equal(untouched.begin(), untouched.end(), pages.begin() + page * page_bytes_) != used[page]) continue;
    return report(fmt::format("{}: block {} {}", label(what), options_.first_block + page - 1,
                              used[page] ? "was not written" : "holds no token and was written"));
  }
}

void PagedModel::run(const std::string& what, const std::vector<Work>& work, int more_seqs, int more_tokens) {
  const Step step = make_step(work, more_seqs, more_tokens);
  load(step, work);
  enqueue(step);
  expect_results(what, step);
  expect_pages(what);
}

}  // namespace quire::test
