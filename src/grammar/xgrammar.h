#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "grammar/unique_strings.h"

namespace xgrammar {
class CompiledGrammar;
class GrammarMatcher;
class TokenizerInfo;
}  // namespace xgrammar

// All that Quire takes from xgrammar. Its headers are seen by one file.
namespace quire {

class Tokenizer;

namespace grammar {

struct Source {
  enum class Syntax : uint8_t { ebnf, lark, structural_tag };

  Syntax syntax = Syntax::ebnf;
  std::string text;
  bool may_name_tokens = false;                            // whether a special token is allowed if the text holds it
  std::vector<std::pair<std::string, std::string>> named;  // the name and EBNF of each @reference in Lark
  Outline outline;
};

struct Vocabulary {
  Vocabulary(const Tokenizer& tokenizer, int vocab_size, std::vector<int32_t> stop);

  // Empty for an id that is no token.
  std::string_view text(int32_t token) const;
  std::vector<int32_t> starting_with(std::string_view prefix) const;

  // Each answer is kept, so `part` must not come from a client.
  const std::vector<int32_t>& containing(const std::string& part) const;

  int size;
  std::vector<int32_t> stop_tokens;
  std::vector<int32_t> special_tokens;  // ascending
  std::shared_ptr<const xgrammar::TokenizerInfo> index;

 private:
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::vector<int32_t>> containing_;
};

// The expression for a `format`, or empty.
std::string builtin_format(const std::string& format);

}  // namespace grammar

struct Grammar {
  // Each state of a grammar has a table of tokens, which may take a pass over the vocabulary. If `lazy`, a table is
  // made when an output first reaches its state. Throws Error.
  Grammar(std::shared_ptr<const grammar::Vocabulary> shared, const grammar::Source& source, bool lazy);

  // Grows with use, if lazy.
  size_t bytes() const;

  std::shared_ptr<const grammar::Vocabulary> vocabulary;
  grammar::Outline outline;
  std::vector<int32_t> banned_tokens;  // ascending: the special tokens that it does not name
  std::shared_ptr<const xgrammar::CompiledGrammar> compiled;
};

namespace grammar {

// A position in a grammar. Stop tokens and banned tokens are the caller's concern.
class Cursor {
 public:
  explicit Cursor(const Grammar& grammar);
  ~Cursor();

  // Both return false, with nothing changed, for what cannot come next.
  bool advance(int32_t token);
  bool advance(std::string_view text);

  void fill(std::span<uint32_t> bits);
  bool complete() const;
  void reset();

 private:
  const Grammar& grammar_;
  std::unique_ptr<xgrammar::GrammarMatcher> matcher_;
  UniqueStrings unique_;
};

}  // namespace grammar
}  // namespace quire
