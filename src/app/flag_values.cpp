#include "app/flag_values.h"

#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

namespace quire {
namespace {

template <class T>
std::optional<T> number(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

}  // namespace

int64_t parse_integer(std::string_view text, int64_t least, int64_t most) {
  const auto value = number<int64_t>(text);
  if (!value || *value < least || *value > most) fail("'{}' is not a whole number from {} to {}", text, least, most);
  return *value;
}

int64_t parse_size(std::string_view text, int64_t most) {
  constexpr std::string_view kUnits = "kmgtKMGT";
  const size_t unit = text.empty() ? kUnits.npos : kUnits.find(text.back());
  if (unit == kUnits.npos) return parse_integer(text, 1, most);

  const bool binary = unit >= 4;
  const std::string_view digits = text.substr(0, text.size() - 1);
  if (binary && digits.find('.') != digits.npos) fail("'{}' has a fraction, which only k, m, g and t allow", text);
  const double size = std::round(number<double>(digits).value_or(0) * std::pow(binary ? 1024 : 1000, unit % 4 + 1));
  if (!(size >= 1 && size < static_cast<double>(most) + 1)) fail("'{}' is not a size from 1 to {}", text, most);
  return static_cast<int64_t>(size);
}

double parse_number(std::string_view text, double least, double most) {
  const double value = number<double>(text).value_or(NAN);
  if (!(value >= least && value <= most)) fail("'{}' is not a number from {} to {}", text, least, most);
  return value;
}

double parse_share(std::string_view text) {
  const double value = number<double>(text).value_or(0);
  if (!(value > 0 && value <= 1)) fail("'{}' is not a number above 0 and at most 1", text);
  return value;
}

std::chrono::milliseconds parse_seconds(std::string_view text) {
  const double value = number<double>(text).value_or(0);
  if (!(value >= 0.001 && value <= 365 * 86400)) fail("'{}' is not a number of seconds from 0.001 to a year", text);
  return std::chrono::milliseconds(std::llround(value * 1000));
}

bool parse_switch(std::string_view text) {
  const std::string word = lower_case(std::string(text));
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  fail("'{}' is neither true nor false", text);
}

void read_named(std::string_view name, FunctionRef<void()> read) {
  try {
    read();
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with(fmt::format("{} ", name))) throw;
    fail("{}: {}", name, error.what());
  }
}

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

std::vector<std::string> split_words(std::string_view text) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote = 0;
  for (const char c : text) {
    if (!quote && std::isspace(static_cast<unsigned char>(c))) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    if (quote ? c == quote : c == '\'' || c == '"') {
      quote = quote ? '\0' : c;
    } else {
      words.back() += c;
    }
  }
  if (quote) fail("a {} is never closed", quote);
  return words;
}

}  // namespace quire
