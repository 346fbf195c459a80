#include "grammar/unique_strings.h"

#include <algorithm>
#include <charconv>

#include "text/utf8.h"

namespace quire::grammar {
namespace {

// FNV-1a.
constexpr uint64_t kEmptyHash = 0xCBF29CE484222325;
uint64_t mix(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x100000001B3; }

uint64_t extend(uint64_t hash, std::string_view text) {
  for (const char byte : text) hash = mix(hash, static_cast<uint8_t>(byte));
  return hash;
}

// What an escape stands for. Empty until it is whole, which takes both halves of a surrogate pair.
std::string decoded(std::string_view escape) {
  constexpr std::string_view kNames = "bfnrt", kControls = "\b\f\n\r\t";
  constexpr size_t kUnitBytes = 6;
  if (escape.size() == 2 && escape[1] != 'u') {
    const size_t index = kNames.find(escape[1]);
    return {index == std::string_view::npos ? escape[1] : kControls[index]};
  }
  if (escape.size() % kUnitBytes != 0) return {};
  const auto unit = [&](size_t at) {
    uint32_t value = 0;
    std::from_chars(escape.data() + at + 2, escape.data() + at + kUnitBytes, value, 16);
    return value;
  };
  uint32_t character = unit(0);
  if (character >= 0xD800 && character < 0xE000) {
    if (escape.size() == kUnitBytes) return {};
    character = 0x10000 + ((character & 0x3FF) << 10) + (unit(kUnitBytes) & 0x3FF);
  }
  std::string out;
  text::append_character(out, character);
  return out;
}

}  // namespace

uint64_t hash_of(std::string_view text) { return extend(kEmptyHash, text); }

bool UniqueStrings::allows(std::string_view text) {
  const size_t frames = frames_.size();
  Position trial = position_;
  const bool allowed = read(trial, text);
  frames_.resize(frames);
  return allowed;
}

void UniqueStrings::add(std::string_view text) {
  read(position_, text);
  seen_.insert(fresh_.begin(), fresh_.end());
}

bool UniqueStrings::read(Position& at, std::string_view text) {
  fresh_.clear();
  for (const char byte : text) {
    if (!at.in_string) {
      if (byte == '[' || byte == '{') open(at, byte == '[');
      if ((byte == ']' || byte == '}') && at.frame >= 0) at.frame = frames_[at.frame].outer;
      if (byte == '"') at = {.frame = at.frame, .in_string = true, .hash = kEmptyHash};
    } else if (byte == '\\' || !at.escape.empty()) {
      const std::string meant = decoded(at.escape += byte);
      at.hash = extend(at.hash, meant);
      if (!meant.empty()) at.escape.clear();
    } else if (byte != '"') {
      at.hash = mix(at.hash, static_cast<uint8_t>(byte));
    } else {
      at.in_string = false;
      if (at.frame < 0 || !frames_[at.frame].unique) continue;
      const uint64_t item = mix(mix(at.hash, 0xFF), at.frame);
      if (seen_.contains(item) || std::ranges::count(fresh_, item) > 0) return false;
      fresh_.push_back(item);
    }
  }
  return true;
}

void UniqueStrings::open(Position& at, bool array) {
  Frame frame{.outer = at.frame, .array = array};
  const auto add = [&](int id) {
    const auto found = outline_->values.find(id);
    if (found == outline_->values.end() || std::ranges::count(frame.values, &found->second) > 0) return;
    frame.values.push_back(&found->second);
    frame.unique = frame.unique || (array && found->second.unique_strings);
  };
  if (at.frame < 0) {
    add(outline_->root);
  } else {
    const Frame& outer = frames_[at.frame];
    for (const Outline::Value* value : outer.values) {
      std::ranges::for_each(outer.array ? value->items : value->other_properties, add);
      if (outer.array) continue;
      for (auto [named, end] = value->properties.equal_range(at.hash); named != end; ++named) add(named->second);
    }
  }
  at.frame = static_cast<int>(frames_.size());
  frames_.push_back(std::move(frame));
}

}  // namespace quire::grammar
