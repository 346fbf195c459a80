#include "layers/embedding.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/error.h"
#include "layers/key_probe.h"

namespace quire {
namespace {

void upload_multiplied(Backend& backend, const Tensor& device, const Tensor& host, float gain) {
  constexpr int64_t kRows = 1024;
  std::vector<float> values;
  for (int64_t first = 0; first < host.rows; first += kRows) {
    const Tensor piece = host.slice(first, std::min(kRows, host.rows - first));
    values.resize(piece.count());
    to_floats(piece.data, piece.dtype, values);
    for (float& value : values) value *= gain;
    backend.upload_as(device.slice(first, piece.rows), {values.data(), DType::f32, piece.rows, piece.cols});
  }
}

}  // namespace

Embedding::Embedding(Loader& loader, const std::string& name, double gain) {
  const ModelConfig& config = loader.checkpoint().config();
  const DType dtype = loader.precision().dtype;
  const Tensor stored = loader.take(name + ".weight", {config.vocab_size, config.hidden_size});
  memory_ = loader.backend().allocate(stored.count() * size_of(dtype));
  table_ = memory_.view(dtype, stored.rows, stored.cols);
  if (loader.precision().dry) return;
  if (gain == 1) {
    loader.backend().upload_as(table_, stored);
  } else {
    upload_multiplied(loader.backend(), table_, stored, static_cast<float>(gain));
  }
}

Embedding Embedding::with_positions(Loader& loader, const std::string& name, int first_row) && {
  const int count = loader.checkpoint().config().max_positions;
  if (const int model_len = loader.precision().model_len.value_or(count); model_len > count) {
    fail("--max-model-len {} is more than the {} positions that the model has learned", model_len, count);
  }
  const Tensor stored = loader.take(name + ".weight", {first_row + count, table_.cols});
  const int rows = std::max(count, kProbeTokens);
  position_memory_ = loader.backend().zeroed(rows * table_.row_bytes());
  positions_ = position_memory_.view(table_.dtype, rows, table_.cols);
  if (!loader.precision().dry) loader.backend().upload_as(positions_.slice(0, count), stored.slice(first_row, count));
  return std::move(*this);
}

Hidden Embedding::operator()(Pass& pass) const {
  Hidden hidden{.residual = pass.rows(pass.scratch.residual, table_.cols)};
  pass.backend.take_rows({.table = table_, .indices = pass.batch.ids, .out = hidden.residual});
  if (positions_) {
    hidden.delta = pass.rows(pass.scratch.delta, table_.cols);
    pass.backend.take_rows({.table = positions_, .indices = pass.batch.positions, .out = hidden.delta});
  }
  return hidden;
}

}  // namespace quire
