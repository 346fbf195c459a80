#include "runner/tiny_fp8.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "runner/harness.h"

namespace quire {
namespace {

void write_weights(const std::filesystem::path& path, bool blocks) {
  std::string header = "{";
  std::string data;
  const auto add = [&](const std::string& name, const Shape& shape, DType dtype, const std::vector<float>& values) {
    const size_t start = data.size();
    data.resize(start + values.size() * size_of(dtype));
    from_floats(values, dtype, &data[start]);
    header += fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}},)", name,
                          dtype == DType::f32 ? "F32" : "F8_E4M3", shape, start, data.size());
  };

  const Checkpoint original(tiny_folder());
  float largest_input = 8;
  for (const std::string& name : original.names()) {
    const Tensor tensor = original.find(name);
    std::vector<float> values(tensor.count());
    to_floats(tensor.data, tensor.dtype, values);
    if (!name.ends_with("_proj.weight")) {
      add(name, original.shape(name), DType::f32, values);
      continue;
    }
    const float scale = std::abs(std::ranges::max(values, {}, [](float x) { return std::abs(x); })) / kE4m3Max;
    for (float& value : values) value /= scale;
    add(name, original.shape(name), DType::e4m3, values);
    if (blocks) {
      const Shape grid{tensor.rows / kScaleGroup, tensor.cols / kScaleGroup};
      add(name + "_scale_inv", grid, DType::f32, std::vector(grid[0] * grid[1], scale));
    } else {
      largest_input += 0.7F;
      add(name + "_scale", {1}, DType::f32, {scale});
      add(name.substr(0, name.rfind('.')) + ".input_scale", {1}, DType::f32, {largest_input / kE4m3Max});
    }
  }
  header += R"("__metadata__":{}})";
  header.append(8 - header.size() % 8, ' ');
  const uint64_t size = header.size();
  std::ofstream(path, std::ios::binary) << std::string_view(reinterpret_cast<const char*>(&size), sizeof size) << header
                                        << data;
}

}  // namespace

Checkpoint tiny_fp8(WeightFormat format) {
  const bool blocks = format == WeightFormat::fp8_block;
  const std::filesystem::path folder = tiny_folder() / (blocks ? "blocks" : "static");  // and so removed with that
  if (std::filesystem::create_directory(folder)) {
    std::filesystem::copy(tiny_folder() / "config.json", folder);
    write_weights(folder / "model.safetensors", blocks);
  }
  constexpr const char* kFp8 = R"({"num_bits":8,"type":"float","symmetric":true,"strategy":"tensor","dynamic":false})";
  const std::string config =
      blocks ? R"({"quant_method":"fp8","activation_scheme":"dynamic","weight_block_size":[128,128]})"
             : fmt::format(R"({{"quant_method":"compressed-tensors","format":"float-quantized","ignore":["lm_head"],
                 "config_groups":{{"all":{{"targets":["Linear"],"weights":{0},"input_activations":{0}}}}}}})",
                           kFp8);
  return Checkpoint(folder, {.hf_overrides = fmt::format(R"({{"quantization_config":{}}})", config)});
}

}  // namespace quire
