// Shows the Python tests what the checkpoint module does.
//
//   checkpoint_probe locate MODEL [revision=R] [dir=D] [token=T] [files=tokenizer]
//                                 [format=safetensors|torch] [check=config]
//   checkpoint_probe tensors FOLDER    a line for each: name, shape, and the bytes in hexadecimal or the error
//   checkpoint_probe fnuz FOLDER       a line for each: name, and the values that its codes convert to or the error
//   checkpoint_probe config FOLDER...  a line of JSON for each

#include <fmt/ranges.h>

#include <map>
#include <span>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/fnuz.h"
#include "checkpoint/hub.h"

namespace quire {
namespace {

void locate(std::span<const std::string> arguments) {
  std::map<std::string, std::string> settings;
  for (const std::string& word : arguments.subspan(1)) {
    settings[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  HubOptions options{.revision = settings["revision"], .download_dir = settings["dir"], .token = settings["token"]};
  if (settings["files"] == "tokenizer") options.files = HubOptions::Files::tokenizer;
  if (settings["format"] == "safetensors") options.format = LoadFormat::safetensors;
  if (settings["format"] == "torch") options.format = LoadFormat::torch;
  if (settings["check"] == "config") options.before_weights = [](const auto& folder) { read_model_config(folder); };
  fmt::print("{}\n", locate_model(arguments[0], options).string());
}

void print_tensors(const Checkpoint& checkpoint) {
  for (const std::string& name : checkpoint.names()) {
    fmt::print("{}\t{}\t", name, checkpoint.shape(name));
    try {
      const Tensor tensor = checkpoint.find(name);
      fmt::print("{}\t{:02x}\n", tensor.dtype, fmt::join(std::span(tensor.as<uint8_t>(), tensor.bytes()), ""));
    } catch (const Error& error) {
      fmt::print("error\t{}\n", error.what());
    }
  }
}

void print_fnuz(const Checkpoint& checkpoint) {
  for (const std::string& name : checkpoint.names()) {
    const Tensor stored = checkpoint.get_codes(name, checkpoint.shape(name));
    std::vector<uint8_t> codes(stored.count());
    fmt::print("{}\t", name);
    try {
      const float factor = fnuz_to_e4m3(name, {stored.as<const uint8_t>(), codes.size()}, codes);
      for (const uint8_t code : codes) fmt::print("{} ", double{e4m3_to_float(code)} * factor);
      fmt::print("\n");
    } catch (const Error& error) {
      fmt::print("{}\n", error.what());
    }
  }
}

void print_config(const ModelConfig& c) {
  fmt::print(R"({{"sizes": {}, "eps": {}, "act": "{}", "tied": {}, "windows": [)",
             std::vector{c.vocab_size, c.hidden_size, c.intermediate_size, c.layers, c.heads, c.kv_heads, c.head_dim,
                         c.max_positions},
             c.eps, c.activation, c.tie_word_embeddings);
  for (int layer = 0; layer < c.layers; ++layer) {
    fmt::print("{}{}", layer > 0 ? ", " : "", c.layer_slides[layer] ? *c.sliding_window : 0);
  }
  std::vector rope{c.rope.theta};
  if (c.rope.type == RopeConfig::llama3) {
    rope.insert(rope.end(), {c.rope.factor, c.rope.low_freq_factor, c.rope.high_freq_factor,
                             static_cast<double>(c.rope.original_max_positions)});
  }
  fmt::print("], \"rope\": {}}}\n", rope);
}

void run(const std::vector<std::string>& words) {
  if (words.size() < 2) fail("usage: checkpoint_probe locate|tensors|fnuz|config ARGUMENT...");
  const auto arguments = std::span(words).subspan(1);
  if (words[0] == "locate") return locate(arguments);
  if (words[0] == "tensors") return print_tensors(Checkpoint(arguments[0]));
  if (words[0] == "fnuz") return print_fnuz(Checkpoint(arguments[0]));
  for (const std::string& folder : arguments) print_config(read_model_config(folder));
}

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  try {
    quire::run({argv + 1, argv + argc});
  } catch (const quire::Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
