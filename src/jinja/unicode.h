#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Python's view of a string, which is by code point, on UTF-8. Malformed text is never read out of bounds.
namespace quire::jinja {

// Removes and returns the first or the last code point of a text that is not empty.
std::string_view pop_character(std::string_view& text);
std::string_view pop_last_character(std::string_view& text);

char32_t decode(std::string_view character);
void append_utf8(std::string& out, char32_t code);

size_t count_characters(std::string_view text);
size_t byte_offset(std::string_view text, size_t characters);  // at most text.size()

bool is_space(char32_t code);
bool is_printable(char32_t code);
bool is_letter(char32_t code);
bool is_digit(char32_t code);
bool is_upper(char32_t code);
bool is_lower(char32_t code);

// `set` holds the characters to remove; without it, white space is removed.
std::string_view strip_left(std::string_view text, std::optional<std::string_view> set = {});
std::string_view strip_right(std::string_view text, std::optional<std::string_view> set = {});
std::string_view strip(std::string_view text, std::optional<std::string_view> set = {});

enum class Case { lower, upper, capitalized, title };
std::string change_case(std::string_view text, Case wanted);

std::vector<std::string_view> split_lines(std::string_view text, bool keep_ends = false);

}  // namespace quire::jinja
