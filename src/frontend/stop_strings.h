#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace quire {

// A stop string with its Knuth-Morris-Pratt table. All the choices of a request share one.
class StopString {
 public:
  explicit StopString(std::string text);  // not empty

  const std::string& text() const { return text_; }

  // How many bytes match after `byte`, if `matched` (fewer than all) did before it.
  size_t advance(size_t matched, char byte) const;

  // How many still match when a whole match is passed over.
  size_t overlap() const { return borders_.back(); }

 private:
  std::string text_;
  std::vector<uint32_t> borders_;  // [i]: the longest proper prefix that also ends the first i + 1 bytes
};

// Passes one output's text on up to the first stop string, in time linear in the text. The match that ends first wins,
// and of those the longest.
class StopFilter {
 public:
  // `stops` must outlive the filter. With `keep_match` the stop string is passed on too, so nothing need be held.
  StopFilter(const std::vector<StopString>& stops, bool keep_match);

  // Appends to `out` what can no longer be part of a match. Returns the string that matched, or null; after a match the
  // filter is spent. Unless `armed`, a match that ends in `text` is passed over.
  const StopString* add(std::string_view text, std::string& out, bool armed = true);

  // The output has ended with no match: appends what is held.
  void flush(std::string& out);

 private:
  void release(std::string_view text, size_t count, std::string& out) const;

  const std::vector<StopString>* stops_;
  bool keep_match_;
  std::vector<size_t> matched_;  // for each stop string
  std::string_view held_;        // it could begin a match, so it is a prefix of a stop string and needs no copy
};

}  // namespace quire
