// An input that starts with a brace is tokenizer.json, `~`, tokenizer_config.json, `~` and a text. Any other is a text
// for a built-in byte-level tokenizer, which must give it back.

#include "text/tokenizer.h"

#include <fmt/format.h>

#include <optional>
#include <vector>

#include "base/error.h"
#include "fuzz/target.h"
#include "text/detokenizer.h"
#include "text/utf8.h"

namespace {

using namespace quire;

Tokenizer load(std::string_view json, std::string_view config) {
  static const fuzz::TemporaryFolder folder;
  folder.write("tokenizer.json", json);
  folder.write("tokenizer_config.json", config.empty() ? "{}" : config);
  return Tokenizer(folder.path());
}

Tokenizer byte_level() {
  std::string vocabulary;
  for (int byte = 0, next_stand_in = 256; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    vocabulary += fmt::format(R"("\u{:04x}": {}, )", printable ? byte : next_stand_in++, byte);
  }
  return load(R"({"model": {"type": "BPE", "vocab": {)" + vocabulary + R"("aa": 256, "aaa": 257, "Ġa": 258, "Ã©": 259},
      "merges": ["a a", "aa a", "Ġ a", "Ã ©"]},
      "added_tokens": [{"content": "<|end|>", "special": true}, {"content": "<|e"}],
      "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false}, "decoder": {"type": "ByteLevel"}})",
              {});
}

bool is_utf8(std::string_view bytes) { return text::valid_length(bytes) == bytes.size(); }

std::string stream(const Tokenizer& tokenizer, std::span<const int32_t> ids, size_t prompt, bool skip) {
  Detokenizer detokenizer(tokenizer, ids.first(prompt), skip);
  std::string joined;
  for (const int32_t id : ids.subspan(prompt)) {
    const std::string piece = detokenizer.add(id);
    QUIRE_CHECK(is_utf8(piece));
    joined += piece;
  }
  return joined + detokenizer.flush();
}

void check_decoding(const Tokenizer& tokenizer, std::span<const int32_t> ids) {
  for (const bool skip : {false, true}) {
    QUIRE_CHECK(stream(tokenizer, ids, 0, skip) == tokenizer.decode(ids, skip));
    QUIRE_CHECK(is_utf8(stream(tokenizer, ids, ids.size() / 2, skip)));
  }
}

// The ids of the text, unless it is refused.
std::optional<std::vector<int32_t>> exercise(const Tokenizer& tokenizer, std::string_view input) {
  std::vector<int32_t> ids;
  for (const char byte : input) ids.push_back(static_cast<uint8_t>(byte) % (tokenizer.vocab_size() + 2));
  check_decoding(tokenizer, ids);
  try {
    ids = tokenizer.encode(input, true);
  } catch (const Error&) {
    return std::nullopt;
  }
  QUIRE_CHECK(is_utf8(input));
  for (const int32_t id : ids) QUIRE_CHECK(id >= 0 && id < tokenizer.vocab_size());
  check_decoding(tokenizer, ids);
  return ids;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string_view input = fuzz::as_text(data, size);
  if (!input.starts_with('{')) {
    static const Tokenizer built_in = byte_level();
    const auto ids = exercise(built_in, input);
    QUIRE_CHECK(ids ? built_in.decode(*ids, false) == input : !is_utf8(input));
    return 0;
  }
  const std::string_view json = fuzz::take_part(input), config = fuzz::take_part(input);
  std::optional<Tokenizer> loaded;
  try {
    loaded = load(json, config);
  } catch (const Error&) {
    return 0;
  }
  exercise(*loaded, input);
  return 0;
}
