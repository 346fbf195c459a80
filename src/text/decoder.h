#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "text/pattern.h"
#include "text/string_list.h"

namespace quire::text {

// A decoder in the form that can stream: rewrite each token, read it as bytes, join them, strip the start.
struct DecoderSpec {
  struct Replace {
    Pattern pattern;
    std::string content;
    std::string content_in_first_token;
  };
  enum class Spelling {
    plain,
    spaced,         // a space comes before each token but the first
    byte_level,     // in the byte alphabet
    byte_fallback,  // plain, but for <0x00> to <0xFF>
  };

  std::vector<Replace> replacements;
  Spelling spelling = Spelling::plain;
  size_t spaces_to_strip = 0;
};

// The bytes that each token stands for.
class Decoder {
 public:
  // The spellings are by id, and empty where there is no token.
  Decoder(DecoderSpec spec, std::span<const std::string_view> spellings);

  int32_t size() const { return static_cast<int32_t>(spellings_.size()); }
  bool has(int32_t id) const { return id >= 0 && id < size() && !spellings_[id].empty(); }

  std::string_view spelling(int32_t id) const { return has(id) ? spellings_[id] : std::string_view(); }
  std::string_view bytes(int32_t id) const { return has(id) ? bytes_[id] : std::string_view(); }
  std::string bytes_as_first_token(int32_t id) const { return read(spellings_[id], true); }

  size_t spaces_to_strip() const { return spec_.spaces_to_strip; }

  // Whether a broken character gives one U+FFFD for each of its bytes, or one in all.
  bool replaces_each_byte() const { return spec_.spelling == DecoderSpec::Spelling::byte_fallback; }

 private:
  std::string read(std::string_view spelling, bool is_first) const;

  DecoderSpec spec_;
  StringList spellings_, bytes_;
};

}  // namespace quire::text
