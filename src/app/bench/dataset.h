#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace quire::bench {

enum class DatasetKind : uint8_t { random, sharegpt, custom, prefix_repetition };

struct DatasetOptions {
  DatasetKind kind = DatasetKind::random;
  std::string path;
  int prompts = 1000;  // 0 is all of a file's
  uint64_t seed = 0;
  std::optional<int> output_len;  // empty is the file's own, or else 128
  bool shuffle = true;
  bool oversample = true;     // a file with too few prompts repeats some
  bool chat_template = true;  // custom

  // random
  int input_len = 1024;
  int shared_len = 0;
  double input_spread = 0;
  double output_spread = 0;

  // prefix_repetition
  int prefix_len = 256;
  int suffix_len = 256;
  int prefixes = 10;
};

struct Sample {
  std::string prompt;
  int prompt_len = 0;  // a made-up prompt's leaves out what the tokenizer adds, such as BOS
  int output_len = 0;
};

// Never empty. `folder` has the tokenizer and its chat template.
std::vector<Sample> make_samples(const DatasetOptions& options, const std::filesystem::path& folder);

}  // namespace quire::bench
