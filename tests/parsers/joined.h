#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/function_ref.h"
#include "text/parsers/output_parser.h"
#include "text/utf8.h"

namespace quire {

// What a client has once it has joined a choice's deltas.
struct Joined {
  std::string reasoning, content;
  std::vector<std::pair<std::string, std::string>> calls;  // name and arguments

  bool operator==(const Joined&) const = default;

  // Checks what every delta promises.
  void add(const std::vector<ParsedDelta>& deltas) {
    using Kind = ParsedDelta::Kind;
    for (const ParsedDelta& delta : deltas) {
      QUIRE_CHECK(!delta.text.empty() && text::valid_length(delta.text) == delta.text.size());
      QUIRE_CHECK(delta.id.empty() == (delta.kind != Kind::call));
      if (delta.kind == Kind::reasoning) {
        QUIRE_CHECK(content.empty() && calls.empty());
        reasoning += delta.text;
      } else if (delta.kind == Kind::content) {
        content += delta.text;
      } else {
        if (delta.kind == Kind::call) calls.emplace_back(delta.text, "");
        QUIRE_CHECK(!calls.empty() && std::cmp_equal(delta.index + 1, calls.size()));
        if (delta.kind == Kind::arguments) calls.back().second += delta.text;
      }
    }
  }
};

inline Joined parse_in_pieces(const OutputFormat& format, std::string_view output, FunctionRef<size_t()> next_length) {
  OutputParser parser(format);
  Joined joined;
  while (!output.empty()) {
    const size_t length = std::min(next_length(), output.size());
    joined.add(parser.feed(output.substr(0, length)));
    output.remove_prefix(length);
  }
  joined.add(parser.finish());
  QUIRE_CHECK(std::cmp_equal(parser.calls(), joined.calls.size()));
  return joined;
}

}  // namespace quire
