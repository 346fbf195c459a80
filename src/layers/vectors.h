#pragma once

#include <string>
#include <vector>

#include "layers/loader.h"

// Small weights, which are kept in float32. So a model's constants fold into them at no loss.
namespace quire {

// A stored x becomes (x + offset) * gain.
struct Fold {
  float offset = 0;
  float gain = 1;
};

inline std::vector<float> take_floats(Loader& loader, const std::string& name, int64_t count, Fold fold = {}) {
  const Tensor tensor = loader.take(name, {count});
  std::vector<float> values(count);
  if (loader.checkpoint().has_weights() || !loader.precision().dry) to_floats(tensor.data, tensor.dtype, values);
  for (float& value : values) value = (value + fold.offset) * fold.gain;
  return values;
}

inline Buffer upload_floats(Loader& loader, const std::string& name, int64_t count, Fold fold = {}) {
  return loader.backend().uploaded(take_floats(loader, name, count, fold));
}

}  // namespace quire
