// Usage: grammar_probe TOKENIZER_FOLDER SAMPLES MAX_TOKENS
//
// Reads a JSON schema from each line of its input, and writes a line of JSON for each: the refusal, or outputs drawn at
// random from the masks. An output that did not finish is null.

#include <nlohmann/json.hpp>

#include <array>
#include <iostream>
#include <random>

#include "base/error.h"
#include "grammar/budget.h"
#include "grammar/compiler.h"
#include "grammar/matcher.h"
#include "text/tokenizer.h"

using namespace quire;

namespace {

// Stands in for a model. It draws a class of tokens and then one of its allowed members, so that punctuation, escapes,
// control characters and broken UTF-8 come up far more often than their share of the vocabulary.
class Sampler {
 public:
  explicit Sampler(const Tokenizer& tokenizer) {
    for (int32_t token = 0; token < tokenizer.vocab_size(); ++token) {
      const std::string_view text = tokenizer.bytes(token);
      const auto has = [&](std::string_view any) { return text.find_first_of(any) != std::string_view::npos; };
      const bool odd = std::ranges::any_of(text, [](char byte) { return static_cast<int8_t>(byte) < 0x20; });
      const bool closes = tokenizer.is_special(token) || has("]}");
      classes_[closes             ? 0
               : has("\"")        ? 1
               : has("\\")        ? 2
               : odd              ? 3
               : has(",:@./-")    ? 4
               : text.size() == 1 ? 5
                                  : 6]
          .push_back(token);
    }
  }

  int32_t draw(std::span<const uint32_t> bits) {
    std::ranges::shuffle(order_, random_);
    for (const size_t index : order_) {
      std::vector<int32_t> allowed;
      for (const int32_t token : classes_[index]) {
        if ((bits[token / 32] >> (token % 32) & 1) != 0) allowed.push_back(token);
      }
      if (!allowed.empty()) return allowed[random_() % allowed.size()];
    }
    fail("The mask is empty");
  }

 private:
  std::array<std::vector<int32_t>, 7> classes_;
  std::array<size_t, 9> order_{0, 0, 1, 1, 2, 3, 4, 5, 6};
  std::mt19937 random_{std::mt19937::default_seed};  // NOLINT(bugprone-random-generator-seed)
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) fail("usage: grammar_probe TOKENIZER_FOLDER SAMPLES MAX_TOKENS");
  const Tokenizer tokenizer(argv[1]);
  const int samples = std::stoi(argv[2]), max_tokens = std::stoi(argv[3]);
  const GrammarCompiler compiler(tokenizer, tokenizer.vocab_size(), {tokenizer.eos_id().value_or(0)});
  Sampler sampler(tokenizer);
  std::vector<uint32_t> bits(mask_words(tokenizer.vocab_size()));

  for (std::string line; std::getline(std::cin, line);) {
    nlohmann::json result;
    try {
      const double start = grammar::thread_seconds();
      const auto grammar = compiler.compile({.kind = GrammarSpec::Kind::json_schema, .text = line});
      result["compile_seconds"] = grammar::thread_seconds() - start;
      for (int sample = 0; sample < samples; ++sample) {
        GrammarMatcher matcher(grammar);
        std::vector<int32_t> tokens;
        while (!matcher.finished() && std::ssize(tokens) < max_tokens) {
          const double before = grammar::thread_seconds();
          QUIRE_CHECK(matcher.fill(bits));
          result["mask_seconds"].push_back(grammar::thread_seconds() - before);
          tokens.push_back(sampler.draw(bits));
          if (!matcher.accept(tokens.back()))
            fail("{}: an allowed token was refused: {:?}", line, tokenizer.decode(tokens, false));
        }
        tokens.pop_back();
        result["outputs"].push_back(matcher.finished() ? nlohmann::json(tokenizer.decode(tokens, false)) : nullptr);
      }
    } catch (const RequestError& error) {
      result["error"] = error.what();
    }
    std::cout << result.dump() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
