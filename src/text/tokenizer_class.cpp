#include "text/tokenizer_class.h"

#include <algorithm>

#include "base/error.h"

namespace quire::text {
namespace {

// Escaped for a JSON string.
constexpr std::string_view kQwenWords =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*)"
    R"(|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+)";

TokenizerClass gpt2(bool add_prefix_space) {
  constexpr std::string_view kSteps = R"({{
      "pre_tokenizer": {{"type": "ByteLevel", "add_prefix_space": {}}},
      "decoder": {{"type": "ByteLevel"}}}})";
  return {fmt::format(kSteps, add_prefix_space),
          R"({"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>"})", false};
}

TokenizerClass qwen2(bool add_prefix_space) {
  constexpr std::string_view kSteps = R"({{
      "normalizer": {{"type": "NFC"}},
      "pre_tokenizer": {{"type": "Sequence", "pretokenizers": [
          {{"type": "Split", "pattern": {{"Regex": "{}"}}}},
          {{"type": "ByteLevel", "add_prefix_space": {}, "use_regex": false}}]}},
      "decoder": {{"type": "ByteLevel"}}}})";
  return {fmt::format(kSteps, kQwenWords, add_prefix_space),
          R"({"eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>", "pad_token": "<|endoftext|>"})", true};
}

}  // namespace

TokenizerClass find_tokenizer_class(std::string_view name, std::string_view model_type, bool add_prefix_space) {
  if (name == "Qwen2Tokenizer" || name == "Qwen2TokenizerFast") return qwen2(add_prefix_space);
  if (name == "GPT2Tokenizer" || name == "GPT2TokenizerFast") {
    // AutoTokenizer does not trust the name in a Qwen2 model.
    return model_type == "qwen2" ? qwen2(add_prefix_space) : gpt2(add_prefix_space);
  }
  if (!name.empty()) {
    fail(
        "the tokenizer_class {} needs a tokenizer.json; only GPT2Tokenizer and Qwen2Tokenizer are read from vocab.json",
        name);
  }
  if (model_type == "gpt2" || model_type == "opt") return gpt2(add_prefix_space);
  if (model_type == "qwen2" || model_type == "qwen2_moe" || model_type == "qwen3" || model_type == "qwen3_moe") {
    return qwen2(add_prefix_space);
  }
  fail("tokenizer_config.json names no tokenizer_class for vocab.json, and the model_type {:?} implies none",
       model_type);
}

StringList parse_merges(std::string_view text) {
  StringList merges;
  for (size_t number = 1; !text.empty(); ++number) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (line.starts_with("#version")) continue;
    if (std::ranges::count(line, ' ') != 1) {
      fail("line {} of merges.txt is not two tokens: {:?}", number, line.substr(0, 80));
    }
    const size_t space = line.find(' ');
    merges.push_back(line.substr(0, space));
    merges.push_back(line.substr(space + 1));
  }
  return merges;
}

}  // namespace quire::text
