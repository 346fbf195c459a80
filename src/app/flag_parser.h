#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "app/flag_values.h"

// Reads flags by the rules of vLLM's parser, which no C++ library shares: unique prefixes, short names of several
// letters, three ways to turn a switch off, dotted keys of JSON values, and a YAML file beneath the command line.
namespace quire {

using Text = const std::string&;
using Words = std::vector<std::string>;
using Environment = std::map<std::string, std::string, std::less<>>;
using Reader = std::function<void(Text)>;

enum class Takes : uint8_t {
  toggle,    // nothing; it reads as "true" or "false"
  value,     // one word; `None` is the default again
  optional,  // the same, or nothing for the default
  text,      // the next word, whatever it is
  json,      // a value that also has dotted keys; it reads as compact JSON
  list,      // one word or more
};

struct Flag {
  Words names;  // the first is the one that messages use
  Takes takes = Takes::value;
  std::function<void(const Words&)> read;
  std::string group;  // its heading in the help; empty hides it
  std::string kind;   // stands for the value in the help
  std::string help;
  std::string variable;  // in the environment, which gives the value if neither the command line nor the file does
};

// The flags of one command. First they are added, then given, then read. All that is wrong throws Error.
class FlagParser {
 public:
  explicit FlagParser(Words& notices) : notices_(notices) {}

  void add(Flag flag);
  void back_with_variable(Text name, Text variable) { flags_[spellings_.at(name).flag].variable = variable; }
  bool knows(Text name) const { return spellings_.contains(name); }
  void notice(std::string text) const { notices_.push_back(std::move(text)); }

  // Returns the words that belong to no flag. The last repeat of a flag wins.
  Words take(std::span<const std::string> words);
  // These three leave alone the flags that have been given already.
  void offer(Text name, Text value);
  void offer_file(Text path);
  void offer_variables(const Environment& environment);

  std::optional<std::string> given(Text name) const;

  // Calls the reader of each flag that was given, once, in the order in which they were added.
  void read() const;

  // The flags whose name or heading holds `keyword`.
  std::string help(std::string_view keyword) const;

 private:
  struct Spelling {
    size_t flag;
    bool negates;
    bool operator==(const Spelling&) const = default;
  };
  struct Use {
    Words values;        // none is the default
    std::string dotted;  // the object that dotted keys have built, which replaces `values`
    std::string place;   // "FILE, line N: " or "VARIABLE: ", if it came from there
  };
  using Uses = std::map<size_t, Use>;

  Spelling resolve(std::string name) const;
  [[noreturn]] void refuse_unknown(Text name) const;
  void record(Uses& uses, Spelling spelling, Text name, Words values) const;

  Words& notices_;
  std::vector<Flag> flags_;
  std::map<std::string, Spelling> spellings_;
  Uses uses_;
};

// Adds flags under one heading of the help. `names` are separated by spaces.
struct FlagGroup {
  FlagParser& parser;
  std::string title;

  void add(std::string_view names, Text kind, Text help, const Reader& read, Takes takes = Takes::value) const;
  void toggle(std::string_view names, Text help, bool& target, bool inverted = false) const;
  void list(std::string_view names, Text kind, Text help, std::function<void(const Words&)> read) const;
};

template <class T>
Reader store(T& target) {
  return [&target](Text value) { target = value; };
}

template <class T>
Reader integer(T& target, int64_t least, int64_t most = kMostInt) {
  return [&target, least, most](Text value) { target = parse_integer(value, least, most); };
}

template <class T>
Reader size(T& target, int64_t most = kMostInt) {
  return [&target, most](Text value) { target = parse_size(value, most); };
}

// Stores a JSON object.
Reader object(std::string& target);

// Hands each member of a JSON object to the reader for its key, and refuses other keys. A null is the default.
void read_members(Text object, const std::map<std::string, Reader>& readers);

// The nearest of `names` to a mistyped one, if any is near.
std::optional<std::string> nearest(std::string_view word, const Words& names);

}  // namespace quire
