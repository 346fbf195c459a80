#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/decoder.h"
#include "text/normalizer.h"
#include "text/pre_tokenizer.h"

namespace quire::text {

// What a checkpoint's tokenizer files say.
struct TokenizerSpec {
  BpeSpec model;
  std::vector<AddedToken> added_tokens;  // without ids: those follow from the vocabulary and this order
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  std::vector<int32_t> prefix, suffix;  // the special tokens around a text
  DecoderSpec decoder;
  std::optional<std::string> bos_token, eos_token;
  bool add_bos = false, add_eos = false;  // as the prefix and the suffix, whose ids are not known yet
};

TokenizerSpec read_tokenizer_spec(const std::filesystem::path& folder);

}  // namespace quire::text
