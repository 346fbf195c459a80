#include "app/flag_parser.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

#include "app/config_file.h"
#include "app/json_values.h"

namespace quire {
namespace {

constexpr size_t kHelpColumn = 42;
constexpr size_t kNone = std::string::npos;

// Neither a negative number nor a text that happens to start with a dash.
bool is_flag(std::string_view word) {
  const std::string_view name = word.substr(0, word.find('='));
  return name.size() > 1 && name[0] == '-' && !std::isdigit(static_cast<unsigned char>(name[1])) && name[1] != '.' &&
         name.find_first_of(" \n") == kNone;
}

// -O3 has its value attached. With a dotted key or with JSON, -O is an older name of -cc.
std::string expand_level(Text word, Text next) {
  if (!word.starts_with("-O")) return word;
  std::string rest = word.substr(2);
  if (!rest.empty() && rest[0] != '=' && rest[0] != '.') rest.insert(0, "=");
  const bool is_config = rest.empty() ? next.starts_with('{') : rest[0] == '.' || rest.starts_with("={");
  return (is_config ? "-cc" : "-O") + rest;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t at = 1; at < row.size(); ++at) {
      const size_t best = std::min({row[at] + 1, row[at - 1] + 1, diagonal + (c == b[at - 1] ? 0 : 1)});
      diagonal = std::exchange(row[at], best);
    }
  }
  return row.back();
}

Words values_from_file(const ConfigEntry& entry, Takes takes, bool dotted) {
  if (dotted && entry.key.ends_with('+')) return {fmt::format("{}", fmt::join(entry.words, ","))};
  if (dotted) return {entry.kind == ConfigEntry::scalar && entry.json.starts_with('"') ? entry.words[0] : entry.json};
  if (entry.kind == ConfigEntry::null || (entry.json == "[]" && takes != Takes::json))
    return takes == Takes::list ? Words{""} : Words{};
  if (takes == Takes::optional && (entry.json == "true" || entry.json == "false")) return {};
  // vLLM hands a list's items to the flag, so its users write a JSON list as a list of one string.
  const bool holds_json =
      entry.words.size() == 1 && (entry.kind == ConfigEntry::scalar || entry.words[0].starts_with('['));
  if (takes == Takes::json && !holds_json) return {entry.json};
  if (entry.kind == ConfigEntry::map) return {entry.json};
  if (takes != Takes::list && entry.words.size() > 1) fail("{} takes one value, not a list", entry.key);
  return entry.words;
}

}  // namespace

void FlagParser::add(Flag flag) {
  const size_t index = flags_.size();
  for (Text name : flag.names) {
    spellings_[name] = {index, false};
    if (flag.takes != Takes::toggle || !name.starts_with("--")) continue;
    spellings_.try_emplace("--no-" + name.substr(2), Spelling{index, true});
    if (name.starts_with("--enable-")) spellings_.try_emplace("--disable-" + name.substr(9), Spelling{index, true});
    if (name.starts_with("--disable-")) spellings_.try_emplace("--enable-" + name.substr(10), Spelling{index, true});
  }
  flags_.push_back(std::move(flag));
}

FlagParser::Spelling FlagParser::resolve(std::string name) const {
  name = name.substr(0, name.find('.'));
  std::ranges::replace(name, '_', '-');
  auto entry = spellings_.lower_bound(name);
  if (entry != spellings_.end() && entry->first == name) return entry->second;
  if (!name.starts_with("--") || name.size() == 2) refuse_unknown(name);

  Words matches;
  for (; entry != spellings_.end() && entry->first.starts_with(name); ++entry) {
    if (matches.empty() || spellings_.at(matches[0]) != entry->second) matches.push_back(entry->first);
  }
  if (matches.empty()) refuse_unknown(name);
  if (matches.size() == 1) return spellings_.at(matches[0]);
  if (matches.size() > 6) {
    matches.resize(6);
    matches.back() = "...";
  }
  fail("{} could be any of {}", name, fmt::join(matches, ", "));
}

void FlagParser::refuse_unknown(Text name) const {
  Words names;
  for (const auto& entry : spellings_) names.push_back(entry.first);
  const auto meant = knows(name.substr(1)) ? name.substr(1) : nearest(name, names);
  fail("unknown flag {}; {}", name, meant ? fmt::format("did you mean {}?", *meant) : "see --help");
}

void FlagParser::record(Uses& uses, Spelling spelling, Text name, Words values) const {
  const Flag& flag = flags_[spelling.flag];
  Use& use = uses[spelling.flag];
  if (const size_t dot = name.find('.'); dot != kNone) {
    if (flag.takes != Takes::json) fail("{} does not take JSON, so it has no dotted keys", flag.names[0]);
    read_named(name, [&] {
      use.dotted = with_member(use.dotted.empty() ? "{}" : use.dotted, name.substr(dot + 1), values.at(0));
    });
    return;
  }
  if (flag.takes == Takes::toggle && !values.empty()) {
    read_named(name, [&] { values[0] = parse_switch(values[0]) != spelling.negates ? "true" : "false"; });
  }
  const bool verbatim = flag.takes == Takes::text || flag.takes == Takes::list;
  if (!verbatim && (values == Words{"None"} || (flag.takes == Takes::json && values == Words{""}))) values.clear();
  use.values = std::move(values);
}

Words FlagParser::take(std::span<const std::string> words) {
  Words rest;
  for (size_t at = 0; at < words.size();) {
    Text given = words[at++];
    if (given == "--") {
      rest.insert(rest.end(), words.begin() + static_cast<ptrdiff_t>(at), words.end());
      break;
    }
    if (!is_flag(given)) {
      rest.push_back(given);
      continue;
    }
    const std::string word = expand_level(given, at < words.size() ? words[at] : "");
    const size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    const Spelling spelling = resolve(name);
    const Flag& flag = flags_[spelling.flag];

    const auto follows = [&] { return at < words.size() && (flag.takes == Takes::text || !is_flag(words[at])); };
    Words values;
    if (equals != kNone) {
      values = {word.substr(equals + 1)};
    } else if (flag.takes == Takes::toggle) {
      values = {"true"};
    } else {
      while (follows() && (values.empty() || flag.takes == Takes::list)) values.push_back(words[at++]);
      if (values.empty() && flag.takes != Takes::optional) fail("{} needs a value", flag.names[0]);
    }
    record(uses_, spelling, name, std::move(values));
  }
  return rest;
}

void FlagParser::offer(Text name, Text value) { uses_.try_emplace(resolve(name).flag, Use{.values = {value}}); }

void FlagParser::offer_file(Text path) {
  Uses from_file;
  for (const ConfigEntry& entry : read_config_file(path)) {
    const std::string place = fmt::format("{}, line {}", path, entry.line);
    read_named(place, [&] {
      const std::string name = entry.key.starts_with('-') ? entry.key : "--" + entry.key;
      const Spelling spelling = resolve(name);
      const Flag& flag = flags_[spelling.flag];
      if (flag.names[0] == "--config") fail("one file cannot name another");
      record(from_file, spelling, name, values_from_file(entry, flag.takes, name.find('.') != kNone));
      from_file[spelling.flag].place = place + ": ";
    });
  }
  for (const auto& [flag, use] : from_file) {
    const auto [kept, added] = uses_.try_emplace(flag, use);
    // So that `read` says that the dotted keys have replaced it.
    if (!added && !kept->second.dotted.empty() && kept->second.values.empty()) kept->second.values = use.values;
  }
}

void FlagParser::offer_variables(const Environment& environment) {
  for (size_t index = 0; index < flags_.size(); ++index) {
    const Flag& flag = flags_[index];
    const auto entry = flag.variable.empty() ? environment.end() : environment.find(flag.variable);
    if (entry == environment.end() || entry->second.empty() || uses_.contains(index)) continue;
    record(uses_, {index, false}, flag.names[0], {entry->second});
    uses_[index].place = flag.variable + ": ";
  }
}

std::optional<std::string> FlagParser::given(Text name) const {
  const auto use = knows(name) ? uses_.find(spellings_.at(name).flag) : uses_.end();
  if (use == uses_.end() || use->second.values.empty()) return std::nullopt;
  return use->second.values[0];
}

void FlagParser::read() const {
  for (const auto& entry : uses_) {
    const Flag& flag = flags_[entry.first];
    const Use& use = entry.second;
    if (!use.dotted.empty() && !use.values.empty()) {
      notice(fmt::format("The whole value of {} has no effect: its dotted keys replace it", flag.names[0]));
    }
    const Words values = use.dotted.empty() ? use.values : Words{use.dotted};
    if (values.empty()) continue;
    read_named(use.place + flag.names[0],
               [&] { flag.read(flag.takes == Takes::json ? Words{normalize_json(values[0])} : values); });
  }
}

std::string FlagParser::help(std::string_view keyword) const {
  Words titles;
  std::map<std::string, std::string> lines;
  for (const Flag& flag : flags_) {
    std::string usage = fmt::format("  {}{}{}", fmt::join(flag.names, ", "), flag.kind.empty() ? "" : " ", flag.kind);
    if (flag.group.empty() || lower_case(usage + flag.group).find(keyword) == kNone) continue;
    if (!lines.contains(flag.group)) titles.push_back(flag.group);
    if (usage.size() + 2 > kHelpColumn) lines[flag.group] += std::exchange(usage, "") + "\n";
    lines[flag.group] += fmt::format("{:<{}}{}\n", usage, kHelpColumn, flag.help);
  }
  std::string text;
  for (Text title : titles) text += fmt::format("\n{}:\n{}", title, lines[title]);
  return text;
}

void FlagGroup::add(std::string_view names, Text kind, Text help, const Reader& read, Takes takes) const {
  parser.add({split(names, ' '), takes, [read](const Words& values) { read(values[0]); }, title, kind, help});
}

void FlagGroup::toggle(std::string_view names, Text help, bool& target, bool inverted) const {
  add(names, "", help, [&target, inverted](Text value) { target = (value == "true") != inverted; }, Takes::toggle);
}

void FlagGroup::list(std::string_view names, Text kind, Text help, std::function<void(const Words&)> read) const {
  parser.add({split(names, ' '), Takes::list, std::move(read), title, kind + "...", help});
}

Reader object(std::string& target) {
  return [&target](Text value) {
    if (!value.starts_with('{')) fail("this is not a JSON object");
    target = value;
  };
}

void read_members(Text object, const std::map<std::string, Reader>& readers) {
  for (const auto& member : json_members(object)) {
    const auto reader = readers.find(member.first);
    if (member.second == "null") continue;
    if (reader == readers.end()) {
      Words keys;
      for (const auto& entry : readers) keys.push_back(entry.first);
      fail("the key {} is not supported; the keys are {}", member.first, fmt::join(keys, ", "));
    }
    Text json = member.second;
    read_named(member.first, [&] { reader->second(json.starts_with('"') ? json_text(json) : json); });
  }
}

std::optional<std::string> nearest(std::string_view word, const Words& names) {
  const std::string typed = lower_case(std::string(word));
  // A name that holds every part of what was typed, as --max-model-len does of --max-len, is near too.
  const auto distance = [&](Text name) {
    const Words parts = split(name, '-');
    const auto is_part = [&](Text part) { return std::ranges::count(parts, part) > 0; };
    const size_t edits = edit_distance(typed, name);
    return std::pair(std::ranges::all_of(split(typed, '-'), is_part) ? std::min<size_t>(edits, 2) : edits, edits);
  };
  const auto best = std::ranges::min_element(names, {}, distance);
  if (best == names.end() || distance(*best).first > (typed.size() + 2) / 3) return std::nullopt;
  return *best;
}

}  // namespace quire
