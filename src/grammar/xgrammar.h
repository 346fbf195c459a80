#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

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
  bool may_name_tokens = false;  // whether a special token is allowed if the text holds it
};

struct Vocabulary {
  Vocabulary(const Tokenizer& tokenizer, int vocab_size, std::vector<int32_t> stop);

  int size;
  std::vector<int32_t> stop_tokens;
  std::vector<int32_t> special_tokens;  // ascending
  std::shared_ptr<const xgrammar::TokenizerInfo> index;
};

// The expression for a `format`, or empty.
std::string builtin_format(const std::string& format);

}  // namespace grammar

struct Grammar {
  // Each state of a grammar has a table of tokens, which may take a pass over the vocabulary. If `lazy`, a table is
  // made when an output first reaches its state. Throws Error.
  Grammar(const grammar::Vocabulary& vocabulary, const grammar::Source& source, bool lazy);

  // Grows with use, if lazy.
  size_t bytes() const;

  int vocab_size;
  std::vector<int32_t> stop_tokens;
  std::vector<int32_t> banned_tokens;  // ascending: the special tokens that it does not name
  std::shared_ptr<const xgrammar::CompiledGrammar> compiled;
};

namespace grammar {

// A position in a grammar. Stop tokens and banned tokens are the caller's concern.
class Cursor {
 public:
  explicit Cursor(const Grammar& grammar);
  ~Cursor();

  bool advance(int32_t token);
  void fill(std::span<uint32_t> bits);
  bool complete() const;
  void reset();

 private:
  std::unique_ptr<xgrammar::GrammarMatcher> matcher_;
};

}  // namespace grammar
}  // namespace quire
