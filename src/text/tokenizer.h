#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace quire {

namespace text {
class Decoder;
}

// A BPE tokenizer that gives the same ids as Hugging Face's. Immutable, so any thread may use it.
class Tokenizer {
 public:
  // Reads tokenizer.json, or else vocab.json and merges.txt, and the files of settings that are there. Throws Error,
  // with the name of the part, for one that is damaged or not supported.
  explicit Tokenizer(const std::filesystem::path& folder);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // `add_special_tokens` adds what the tokenizer puts around a text, such as BOS: true for a raw prompt, false for a
  // rendered chat. Added tokens written in the text are recognized either way. Throws RequestError if it is not UTF-8.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;

  // Valid UTF-8: all that a Detokenizer with no prompt gives for these ids.
  std::string decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // What the token stands for in the middle of a text: " the", not "Ġthe". It may be part of a character. Empty for an
  // id that the tokenizer lacks, as those in a model's padding are.
  std::string_view bytes(int32_t id) const;

  bool is_special(int32_t id) const;

  // The id of a token as the vocabulary spells it: "Ġthe", "<|im_end|>".
  std::optional<int32_t> find(std::string_view token) const;

  // The reverse. Empty for an id that the tokenizer lacks.
  std::string_view spelling(int32_t id) const;

  // One more than the highest id, added tokens included.
  int32_t vocab_size() const;

  std::optional<int32_t> bos_id() const;
  std::optional<int32_t> eos_id() const;

 private:
  friend class Detokenizer;
  const text::Decoder& decoder() const;

  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace quire
