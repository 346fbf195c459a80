#pragma once

#include <fmt/format.h>

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/function_ref.h"

// Readers for the values of flags and variables. Each throws Error with a message that the caller puts a name before.
namespace quire {

inline constexpr int64_t kMostInt = std::numeric_limits<int>::max();
inline constexpr int64_t kMostInt64 = std::numeric_limits<int64_t>::max();

int64_t parse_integer(std::string_view text, int64_t least, int64_t most = kMostInt);

// A positive count with an optional unit: k, m, g and t are powers of 1000, and K, M, G and T powers of 1024.
int64_t parse_size(std::string_view text, int64_t most = kMostInt);

// It may be `inf`, if `most` is.
double parse_number(std::string_view text, double least, double most);

// Above 0, and at most 1.
double parse_share(std::string_view text);

// From a millisecond to a year.
std::chrono::milliseconds parse_seconds(std::string_view text);

template <class T>
T parse_choice(std::string_view text, std::initializer_list<std::pair<std::string_view, T>> choices) {
  std::string names;
  for (const auto& [name, value] : choices) {
    if (name == text) return value;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", name);
  }
  fail("'{}' is not supported; the choices are {}", text, names);
}

// 1, true, yes or on, and their opposites, in either case.
bool parse_switch(std::string_view text);

// Runs `read`, and puts `name` before the message of an Error, unless it stands there already.
void read_named(std::string_view name, FunctionRef<void()> read);

std::string lower_case(std::string text);

// Keeps empty parts.
std::vector<std::string> split(std::string_view text, char separator);

// Splits at white space. Single or double quotes keep a word together, as in a shell.
std::vector<std::string> split_words(std::string_view text);

}  // namespace quire
