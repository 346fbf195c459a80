#include "app/bench/dataset.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <utility>

#include "app/bench/draws.h"
#include "app/flag_values.h"
#include "app/text_file.h"
#include "base/log.h"
#include "checkpoint/json.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace quire::bench {
namespace {

using checkpoint::Json;
using Tokens = std::vector<int32_t>;

constexpr int kDefaultOutput = 128;

// Makes up texts of a given number of tokens.
class Writer {
 public:
  Writer(const Tokenizer& tokenizer, uint64_t seed) : draws(seed), tokenizer_(tokenizer) {
    for (int32_t id = 0; id < tokenizer.vocab_size(); ++id) {
      if (tokenizer.is_special(id) || tokenizer.bytes(id).empty()) continue;
      ordinary_.push_back(id);
      if (std::ranges::all_of(tokenizer.bytes(id), [](unsigned char c) { return c < 0x80; })) ascii_.push_back(id);
    }
    if (ascii_.empty()) fail("the tokenizer has no ASCII tokens to make prompts of");
  }

  int64_t draw_place() { return draws.between(0, std::ssize(ordinary_) - 1); }
  int32_t token_at(int64_t place) const { return ordinary_[place % ordinary_.size()]; }

  // Decoding and encoding again changes a sequence's length, so it is cut or filled up until that no longer happens.
  Tokens settle(Tokens tokens, size_t length) {
    constexpr int kTries = 10;
    for (int tries = 0; tries <= kTries; ++tries) {
      size_t kept = std::min(tokens.size(), length);
      while (kept > 0 && kept < tokens.size() && continues_character(tokens[kept])) --kept;
      tokens.resize(kept);
      while (tokens.size() < length) tokens.push_back(ascii_[draws.between(0, std::ssize(ascii_) - 1)]);
      tokens = tokenizer_.encode(text(tokens), /*add_special_tokens=*/false);
      if (tokens.size() == length) return tokens;
    }
    ++misses;
    return tokens;
  }

  Sample sample(const Tokens& tokens, int output_len) const {
    std::string prompt = text(tokens);
    const int length = static_cast<int>(tokenizer_.encode(prompt, /*add_special_tokens=*/false).size());
    return {std::move(prompt), length, output_len};
  }

  NumpyDraws draws;
  int misses = 0;  // texts that did not settle at their length

 private:
  bool continues_character(int32_t id) const {
    const std::string_view bytes = tokenizer_.bytes(id);
    return !bytes.empty() && (bytes[0] & 0xc0) == 0x80;
  }
  std::string text(const Tokens& tokens) const { return tokenizer_.decode(tokens, /*skip_special_tokens=*/false); }

  const Tokenizer& tokenizer_;
  Tokens ordinary_;
  Tokens ascii_;  // none is part of a character
};

int count_tokens(const Tokenizer& tokenizer, std::string_view text) {
  return static_cast<int>(tokenizer.encode(text, /*add_special_tokens=*/true).size());
}

std::vector<Sample> random_samples(const DatasetOptions& options, const Tokenizer& tokenizer, Writer& writer) {
  const auto lengths = [&](int middle, double spread, int64_t least) {
    const auto low = std::max(least, static_cast<int64_t>(std::floor(middle * (1 - spread))));
    if (low + least + options.shared_len == 0) fail("--random-input-len {} allows an empty prompt", options.input_len);
    std::vector<int> drawn(options.prompts);
    for (int& length : drawn) length = writer.draws.between(low, std::ceil(middle * (1 + spread)));
    return drawn;
  };
  const auto inputs = lengths(std::max(0, options.input_len - count_tokens(tokenizer, "")), options.input_spread, 0);
  const auto outputs = lengths(options.output_len.value_or(kDefaultOutput), options.output_spread, 1);
  std::vector<int64_t> starts(options.prompts);
  for (int64_t& start : starts) start = writer.draw_place();
  const Tokens shared = writer.settle({}, options.shared_len);

  std::vector<Sample> samples;
  for (int index = 0; index < options.prompts; ++index) {
    Tokens tokens = shared;
    for (int at = 0; at < inputs[index]; ++at) tokens.push_back(writer.token_at(starts[index] + index + at));
    samples.push_back(writer.sample(writer.settle(tokens, options.shared_len + inputs[index]), outputs[index]));
  }
  return samples;
}

std::vector<Sample> repeated_prefixes(const DatasetOptions& options, Writer& writer) {
  if (options.prompts < options.prefixes) {
    fail("--num-prompts {} is fewer than the {} prefixes", options.prompts, options.prefixes);
  }
  if (options.prefix_len + options.suffix_len == 0) fail("the prefix and the suffix cannot both be empty");
  std::vector<Sample> samples;
  for (int group = 0; group < options.prefixes; ++group) {
    const Tokens prefix = writer.settle({}, options.prefix_len);
    for (int member = 0; member < options.prompts / options.prefixes; ++member) {
      Tokens tokens = writer.settle({}, options.suffix_len);
      tokens.insert(tokens.begin(), prefix.begin(), prefix.end());
      samples.push_back(writer.sample(tokens, options.output_len.value_or(kDefaultOutput)));
    }
  }
  if (options.shuffle) PythonDraws(options.seed).shuffle(samples);
  return samples;
}

// Takes the first entries that `read` accepts, after shuffling them.
std::vector<Sample> choose(std::vector<Json> entries, const DatasetOptions& options,
                           FunctionRef<std::optional<Sample>(const Json&)> read) {
  if (options.shuffle) PythonDraws(options.seed).shuffle(entries);
  std::vector<Sample> samples;
  for (const Json& entry : entries) {
    if (options.prompts > 0 && std::ssize(samples) == options.prompts) break;
    if (std::optional<Sample> sample = read(entry)) samples.push_back(std::move(*sample));
  }
  if (samples.empty()) fail("{} holds no usable prompt", options.path);
  const size_t distinct = samples.size();
  if (std::cmp_less(distinct, options.prompts)) {
    log::warning("{} has only {} usable prompts{}", options.path, distinct,
                 options.oversample ? ", so some repeat" : "");
  }
  PythonDraws draws(options.seed);
  while (options.oversample && std::ssize(samples) < options.prompts) samples.push_back(samples[draws.below(distinct)]);
  return samples;
}

std::vector<Sample> sharegpt_samples(const DatasetOptions& options, const Tokenizer& tokenizer) {
  constexpr int kShortest = 4;
  constexpr int kLongestPrompt = 1024;
  constexpr int kLongestTotal = 2048;
  std::vector<Json> entries =
      Json::parse(R"({"list":)" + read_text_file(options.path) + "}", options.path)["list"].items();
  std::erase_if(entries, [](const Json& entry) { return entry["conversations"].items().size() < 2; });
  return choose(std::move(entries), options, [&](const Json& entry) -> std::optional<Sample> {
    if (entry["image"] || entry["video"]) fail("{} has images or videos, which are not supported", options.path);
    const std::vector<Json> turns = entry["conversations"].items();
    std::string prompt = turns[0]["value"].string();
    const int input = count_tokens(tokenizer, prompt);
    const int output = options.output_len ? *options.output_len : count_tokens(tokenizer, turns[1]["value"].string());
    if (input < kShortest || input > kLongestPrompt || output > kLongestTotal - input) return std::nullopt;
    if (!options.output_len && output < kShortest) return std::nullopt;
    return Sample{std::move(prompt), input, output};
  });
}

std::vector<Sample> custom_samples(const DatasetOptions& options, const Tokenizer& tokenizer,
                                   const ChatTemplate& chat) {
  const std::string text = read_text_file(options.path);
  std::vector<Json> entries;
  for (const Line& line : filled_lines(text)) {
    entries.push_back(Json::parse(line.text, fmt::format("line {} of {}", line.number, options.path)));
  }
  return choose(std::move(entries), options, [&](const Json& entry) -> std::optional<Sample> {
    std::string prompt = entry["prompt"].string();
    if (options.chat_template) {
      read_named("without --skip-chat-template", [&] {
        prompt = chat.render(nlohmann::ordered_json::array({{{"role", "user"}, {"content", prompt}}}));
      });
    }
    const int input = count_tokens(tokenizer, prompt);
    const int output = options.output_len ? *options.output_len : entry["output_tokens"].integer(1, kMostInt);
    return Sample{std::move(prompt), input, output};
  });
}

}  // namespace

std::vector<Sample> make_samples(const DatasetOptions& options, const std::filesystem::path& folder) {
  using enum DatasetKind;
  const bool stored = options.kind == sharegpt || options.kind == custom;
  if (stored && options.path.empty()) fail("this dataset needs --dataset-path");
  if (!stored && !options.path.empty()) fail("--dataset-path needs --dataset-name sharegpt or custom");
  if (!stored && options.prompts == 0) fail("--num-prompts 0 stands for all of a file, but this dataset has none");

  const Tokenizer tokenizer(folder);
  if (options.kind == sharegpt) return sharegpt_samples(options, tokenizer);
  if (options.kind == custom) return custom_samples(options, tokenizer, ChatTemplate::load(folder));
  Writer writer(tokenizer, options.seed);
  auto samples =
      options.kind == random ? random_samples(options, tokenizer, writer) : repeated_prefixes(options, writer);
  if (writer.misses > 0)
    log::warning("{} random texts have another number of tokens than was asked for", writer.misses);
  return samples;
}

}  // namespace quire::bench
