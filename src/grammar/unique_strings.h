#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

namespace quire::grammar {

uint64_t hash_of(std::string_view text);

// Where a schema's values stand, as a graph: enough to tell which arrays of an output must not repeat a string.
struct Outline {
  struct Value {
    bool unique_strings = false;
    std::multimap<uint64_t, int> properties;  // by the hash of their name
    std::vector<int> other_properties, items;
  };

  int root = 0;
  std::map<int, Value> values;  // empty if no array needs it
};

// Follows JSON that a grammar has approved, for what no grammar can say: that the strings of an array differ. They are
// compared by hash, so a collision only rules out one more string.
class UniqueStrings {
 public:
  // `outline` must outlive this.
  explicit UniqueStrings(const Outline& outline) : outline_(&outline) {}

  // Whether `text` can come next without completing a duplicate.
  bool allows(std::string_view text);
  void add(std::string_view text);

 private:
  // An array or an object.
  struct Frame {
    int outer = -1;
    bool array = false, unique = false;
    std::vector<const Outline::Value*> values;  // that it may be
  };

  struct Position {
    int frame = -1;
    bool in_string = false;
    uint64_t hash = 0;   // of the last string, decoded
    std::string escape;  // unfinished
  };

  // Adds to `frames_` and `fresh_`. False at a duplicate.
  bool read(Position& at, std::string_view text);
  void open(Position& at, bool array);

  const Outline* outline_;
  Position position_;
  std::vector<Frame> frames_;          // all so far, so an index names one array
  std::unordered_set<uint64_t> seen_;  // hashes of a string and its frame
  std::vector<uint64_t> fresh_;        // the same, of the text being read
};

}  // namespace quire::grammar
