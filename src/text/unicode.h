#pragma once

#include <string>
#include <string_view>

// Every text here is valid UTF-8.
namespace quire::text {

enum class NormalForm { nfc, nfd, nfkc, nfkd };

std::string to_normal_form(std::string_view text, NormalForm form);

// Character by character, so a final sigma is not special.
std::string to_lower_case(std::string_view text);

// These take Unicode's White_Space.
std::string_view trim_left(std::string_view text);
std::string_view trim_right(std::string_view text);

std::u32string_view punctuation_characters();

}  // namespace quire::text
