#pragma once

#include <string>
#include <string_view>

#include "text/string_list.h"

// A tokenizer in the older form, vocab.json and merges.txt, leaves all else to the Transformers class that reads it.
namespace quire::text {

struct TokenizerClass {
  std::string steps;                // the members of an equal tokenizer.json, but for its model and added tokens
  std::string_view special_tokens;  // a JSON object: the roles that have a token unless the settings say otherwise
  bool resets_special_tokens;       // they lose the flags that the settings give them, such as lstrip
};

// `name` is the tokenizer_class of the settings. Where that is empty, the model's type decides.
TokenizerClass find_tokenizer_class(std::string_view name, std::string_view model_type, bool add_prefix_space);

// From the text of merges.txt to the form that BpeSpec has.
StringList parse_merges(std::string_view text);

}  // namespace quire::text
