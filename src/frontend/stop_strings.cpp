#include "frontend/stop_strings.h"

#include <utility>

namespace quire {

StopString::StopString(std::string text) : text_(std::move(text)), borders_(text_.size()) {
  for (size_t i = 1; i < text_.size(); ++i) borders_[i] = static_cast<uint32_t>(advance(borders_[i - 1], text_[i]));
}

size_t StopString::advance(size_t matched, char byte) const {
  while (matched > 0 && text_[matched] != byte) matched = borders_[matched - 1];
  return text_[matched] == byte ? matched + 1 : 0;
}

StopFilter::StopFilter(const std::vector<StopString>& stops, bool keep_match)
    : stops_(&stops), keep_match_(keep_match), matched_(stops.size()) {}

const StopString* StopFilter::add(std::string_view text, std::string& out, bool armed) {
  const std::vector<StopString>& stops = *stops_;
  for (size_t end = 1; end <= text.size(); ++end) {
    const StopString* match = nullptr;
    size_t length = 0;
    for (size_t i = 0; i < stops.size(); ++i) {
      matched_[i] = stops[i].advance(matched_[i], text[end - 1]);
      if (!armed && matched_[i] == stops[i].text().size()) matched_[i] = stops[i].overlap();
      if (matched_[i] == stops[i].text().size() && matched_[i] > length) {
        match = &stops[i];
        length = matched_[i];
      }
    }
    if (match) {
      release(text, held_.size() + end - (keep_match_ ? 0 : length), out);
      held_ = {};
      return match;
    }
  }

  std::string_view hold;
  for (size_t i = 0; i < stops.size() && !keep_match_; ++i) {
    if (matched_[i] > hold.size()) hold = std::string_view(stops[i].text()).substr(0, matched_[i]);
  }
  release(text, held_.size() + text.size() - hold.size(), out);
  held_ = hold;
  return nullptr;
}

void StopFilter::flush(std::string& out) { out += std::exchange(held_, {}); }

// Appends the first `count` bytes of the held text followed by `text`.
void StopFilter::release(std::string_view text, size_t count, std::string& out) const {
  out += held_.substr(0, count);
  if (count > held_.size()) out += text.substr(0, count - held_.size());
}

}  // namespace quire
