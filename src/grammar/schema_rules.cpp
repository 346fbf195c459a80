#include "grammar/schema_rules.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "grammar/automaton.h"
#include "grammar/numbers.h"
#include "grammar/regex.h"
#include "grammar/rules.h"
#include "grammar/schema.h"
#include "grammar/strings.h"

namespace quire::grammar {
namespace {

constexpr int64_t kMaxSpelledItems = 1000;

// The letters with which every match of an anchored pattern begins.
std::string_view fixed_start(std::string_view pattern) {
  if (!pattern.starts_with('^') || pattern.find('|') != std::string_view::npos) return {};
  size_t end = 1;
  while (end < pattern.size() && (std::isalnum(static_cast<uint8_t>(pattern[end])) != 0 || pattern[end] == '_')) ++end;
  if (end > 1 && pattern.find_first_of("*?{", end) == end) --end;
  return pattern.substr(1, end - 1);
}

bool may_overlap(std::string_view a, std::string_view b) {
  return fixed_start(a).starts_with(fixed_start(b)) || fixed_start(b).starts_with(fixed_start(a));
}

// The types that a case without "type" means, going by its keywords.
int implied_types(const Case& parts) {
  const auto has = [&](std::initializer_list<const char*> keys) {
    return std::ranges::any_of(keys, [&](const char* key) { return !keyword(parts, key).empty(); });
  };
  if (has({"type"})) return types_of(parts);
  if (has({"properties", "additionalProperties", "patternProperties", "required"})) return kObject;
  return has({"items", "prefixItems"}) ? kArray : types_of(parts);
}

class Converter {
 public:
  Converter(const Json& root, const std::optional<std::string>& whitespace, int64_t max_whitespace, bool outlined)
      : root_(root), schema_(root), strings_(rules_), space_(rules_.add()), outlined_(outlined) {
    whitespace ? add_whitespace(*whitespace, max_whitespace) : add_default_whitespace(max_whitespace);
  }

  std::string ebnf() {
    const int root = outline_.root = value({&root_});
    while (!pending_.empty()) {
      const auto [rule, schemas] = std::move(pending_.back());
      pending_.pop_back();
      for (const Case& parts : schema_.cases(schemas)) add_case(rule, parts);
    }
    std::string out = rules_.ebnf(root);
    if (!out.empty()) return out;
    if (schema_.left_out.empty()) refuse("no value satisfies it");
    refuse("'{}' cannot be enforced under not, oneOf or if", fmt::join(schema_.left_out, "', '"));
  }

  Outline take_outline() {
    const bool needed =
        std::ranges::any_of(outline_.values, [](const auto& each) { return each.second.unique_strings; });
    return needed ? std::move(outline_) : Outline{};
  }

 private:
  // One of a list's possible elements.
  struct Element {
    Symbols symbols;
    bool required = false;
  };

  void add_default_whitespace(int64_t longest) {
    rules_.extend(space_, {});
    if (longest == 0) return;
    const std::string token_start = R"([-0-9tfn"{}\[\]])";
    int indent = rules_.add(Symbols{});
    for (int64_t i = 1; i < longest; ++i) {
      indent = rules_.add({std::string(R"([ \t])"), indent});
      rules_.extend(indent, {});
      rules_.set_follower(indent, token_start);
    }
    rules_.extend(space_, {literal(" ")});
    rules_.extend(space_, {literal("\n"), indent});
    rules_.set_follower(space_, token_start);
  }

  void add_whitespace(const std::string& pattern, int64_t longest) {
    Regex regex = Regex::parse(pattern);
    if (!regex.uses_only(" \t\n\r\v\f")) refuse("whitespace_pattern matches more than whitespace");
    keep_json_whitespace(regex);
    const auto fitted = regex.fit(0, longest);
    if (!fitted) refuse("whitespace_pattern needs more than {} characters", longest);
    rules_.extend(space_, {fitted->ebnf(false)});
  }

  // \s matches two characters that JSON does not allow.
  static void keep_json_whitespace(Regex& regex) {
    std::ranges::for_each(regex.parts, keep_json_whitespace);
    if (regex.kind != Regex::Kind::character) return;
    Characters others = complement(regex.characters);
    others.emplace_back('\v', '\f');
    regex.characters = complement(others);
    if (regex.characters.empty()) refuse("whitespace_pattern matches what JSON does not count as whitespace");
  }

  // The rule is filled in later, so that a schema may contain itself.
  int value(AllOf schemas) {
    std::erase_if(schemas, [](const Json* schema) { return *schema == true; });
    const auto [known, added] = values_.try_emplace(schemas, -1);
    if (added) pending_.emplace_back(known->second = rules_.add(), std::move(schemas));
    return known->second;
  }

  void add_case(int rule, const Case& parts) {
    if (const auto listed = schema_.listed_values(parts)) {
      for (const Json* each : *listed) rules_.extend(rule, {literal(each->dump())});
      return;
    }
    const int types = implied_types(parts);
    AllOf excluded;
    for (const Json* list : keyword(parts, kExcluded)) {
      for (const Json& each : *list) excluded.push_back(&each);
    }
    for (const Json& constant : {Json(), Json(true), Json(false)}) {
      if ((types & (constant.is_null() ? kNull : kBoolean)) != 0 &&
          std::ranges::none_of(excluded, [&](const Json* each) { return *each == constant; })) {
        rules_.extend(rule, {literal(constant.dump())});
      }
    }
    if ((types & kInteger) != 0) add_numbers(rule, parts, (types & kFraction) == 0, excluded);
    if ((types & kString) != 0) rules_.extend(rule, {string(parts, excluded)});
    const auto open = [&](Type type, Json::value_t kind) {
      if ((types & type) == 0) return false;
      if (std::ranges::none_of(excluded, [&](const Json* each) { return each->type() == kind; })) return true;
      return schema_.left_out.insert("enum"), false;
    };
    if (open(kArray, Json::value_t::array)) add_arrays(rule, parts);
    if (open(kObject, Json::value_t::object)) add_objects(rule, parts);
  }

  void add_numbers(int rule, const Case& parts, bool integer, AllOf holes) {
    NumberRange range{.integer = integer};
    const auto decimal = [](const Json* number) { return Decimal::parse(number->dump()); };
    for (const Json* x : keyword(parts, "minimum")) range.lower.push_back({decimal(x), false});
    for (const Json* x : keyword(parts, "exclusiveMinimum")) range.lower.push_back({decimal(x), true});
    for (const Json* x : keyword(parts, "maximum")) range.upper.push_back({decimal(x), false});
    for (const Json* x : keyword(parts, "exclusiveMaximum")) range.upper.push_back({decimal(x), true});
    for (const Json* x : keyword(parts, "multipleOf")) range.steps.push_back(decimal(x));
    std::erase_if(holes, [](const Json* hole) { return !hole->is_number(); });
    std::ranges::sort(holes, {}, [](const Json* hole) { return hole->get<double>(); });
    if (holes.empty() && range.lower.empty() && range.upper.empty() && range.steps.empty()) {
      int& shared = integer ? any_integer_ : any_number_;
      if (shared < 0) shared = grammar::add_numbers(rules_, range);
      return rules_.extend(rule, {shared});
    }
    for (size_t i = 0; i <= holes.size(); ++i) {
      NumberRange between = range;
      if (i > 0) between.lower.push_back({decimal(holes[i - 1]), true});
      if (i < holes.size()) between.upper.push_back({decimal(holes[i]), true});
      rules_.extend(rule, {grammar::add_numbers(rules_, between)});
    }
  }

  int string(const Case& parts, const AllOf& excluded) {
    const auto [shortest, longest] = count_range(parts, "Length");
    std::set<std::string> patterns;
    for (const Json* pattern : keyword(parts, "pattern")) patterns.insert(pattern->get<std::string>());
    for (const Json* format : keyword(parts, "format")) {
      const std::string pattern = format_pattern(format->get<std::string>());
      if (!patterns.empty() || pattern.empty()) continue;
      patterns.insert(pattern.starts_with('^') ? pattern : "^" + pattern + "$");
    }
    std::vector<std::string> words;
    for (const Json* each : excluded) {
      if (each->is_string()) words.push_back(each->get<std::string>());
    }
    if (!words.empty()) {
      if (patterns.empty() && shortest <= 1 && longest == kUnbounded) {
        if (shortest == 1) words.emplace_back();
        return strings_.other_than(words);
      }
      return schema_.left_out.insert("enum"), rules_.add();
    }
    const std::string pattern = patterns.empty() ? "" : *patterns.begin();
    const auto [known, added] = known_strings_.try_emplace({patterns, shortest, longest}, -1);
    if (!added) return known->second;
    if (patterns.size() > 1 || has_lookahead(pattern)) {
      std::vector<Condition> conditions;
      for (const std::string& each : patterns)
        std::ranges::move(conditions_of(each, true), std::back_inserter(conditions));
      return known->second = rules_.add({literal("\""), add_intersection(rules_, conditions, shortest, longest, true)});
    }
    if (pattern.empty()) return known->second = strings_.of_length(shortest, longest);
    const auto regex = Regex::parse_pattern(pattern, shortest, longest);
    if (!regex)
      refuse("the pattern or format {:?} cannot be fitted to minLength and maxLength", pattern.substr(0, 200));
    return known->second = rules_.add({literal("\""), regex->ebnf(true), literal("\"")});
  }

  // Adds a bracketed list: some of `elements` in their order, then any number of `extra` (a rule, or -1). Only the
  // first extra counts towards `least`, since a repeated key makes no new property.
  void add_list(int rule, std::string_view brackets, const std::vector<Element>& elements, int extra, int64_t least,
                int64_t most) {
    if (least > most) return;
    if (extra < 0 && most >= std::ssize(elements)) most = kUnbounded;
    const int64_t top = most < kUnbounded ? most : std::max<int64_t>(least, 1);  // higher counts behave alike
    const auto after = [&](int64_t count, Symbols symbols, int next) {
      symbols.insert(symbols.begin(), space_);
      if (count > 0) symbols.insert(symbols.begin(), literal(","));
      symbols.emplace_back(next);
      return symbols;
    };
    std::map<int64_t, int> states{{0, rules_.add()}};  // by the count so far
    rules_.extend(rule, {literal(brackets.substr(0, 1)), states[0]});
    for (const Element& element : elements) {
      std::map<int64_t, int> next;
      const auto state = [&](int64_t count) {
        const auto [found, added] = next.try_emplace(std::min(count, top), -1);
        return added ? found->second = rules_.add() : found->second;
      };
      for (const auto& [count, from] : states) {
        if (count < most) rules_.extend(from, after(count, element.symbols, state(count + 1)));
        if (!element.required) rules_.extend(from, {state(count)});
      }
      states = std::move(next);
    }
    const std::string close = literal(brackets.substr(1));
    for (const auto& [count, from] : states) {
      if (count >= least) rules_.extend(from, count == 0 ? Symbols{close} : Symbols{space_, close});
      if (extra < 0 || count >= most || count + 1 < least) continue;
      rules_.extend(from, after(count, {extra}, more(extra, 0, most < kUnbounded ? most - count - 1 : most, close)));
    }
  }

  // Further elements, each after a comma, and the closing bracket.
  int more(int element, int64_t least, int64_t most, const std::string& close) {
    const int rule = rules_.add();
    if (least == 0) rules_.extend(rule, {space_, close});
    if (most == 0) return rule;
    const int next = rules_.add({literal(","), space_, element});
    if (least == 0 && most == kUnbounded) return rules_.extend(rule, {next, rule}), rule;
    rules_.extend(rule, {{next, times(std::max<int64_t>(least, 1), most)}, space_, close});
    return rule;
  }

  // All the values that the schemas allow, each once, if they are few.
  std::optional<std::vector<Element>> few_values(const AllOf& schemas) {
    std::vector<Element> out;
    AllOf seen;
    for (Case parts : schema_.cases(schemas)) {
      if (!schema_.listed_values(parts)) {
        if ((types_of(parts) & ~(kNull | kBoolean | kInteger)) != 0) return {};
        Json values = Json::array({nullptr, true, false});
        if ((types_of(parts) & kInteger) != 0) {
          AllOf lower = keyword(parts, "minimum"), upper = keyword(parts, "maximum");
          if (lower.empty()) lower = keyword(parts, "exclusiveMinimum");
          if (upper.empty()) upper = keyword(parts, "exclusiveMaximum");
          if (lower.empty() || upper.empty()) return {};
          const auto low = lower[0]->get<double>(), high = upper[0]->get<double>();
          if (high - low > kMaxSpelledItems || std::max(std::abs(low), std::abs(high)) > 1e15) return {};
          for (auto x = static_cast<int64_t>(low); x <= static_cast<int64_t>(high); ++x) values.push_back(x);
        }
        parts.push_back(schema_.keep({{"enum", std::move(values)}}));
      }
      for (const Json* each : schema_.listed_values(parts).value_or(AllOf{})) {
        if (std::ranges::any_of(seen, [&](const Json* other) { return same(*each, *other); })) continue;
        if (std::ssize(seen) > kMaxSpelledItems) return {};
        seen.push_back(each);
        out.push_back({{literal(each->dump())}});
      }
    }
    return out;
  }

  // A string that can always go on can always be made to differ, so refusing a duplicate leads to no dead end.
  bool are_free_strings(const AllOf& schemas) {
    return std::ranges::all_of(schema_.cases(schemas), [](const Case& parts) {
      const auto known = [](const Json* format) { return !format_pattern(format->get<std::string>()).empty(); };
      return types_of(parts) == kString && !first_list(parts) && keyword(parts, "pattern").empty() &&
             count_range(parts, "Length").second == kUnbounded && std::ranges::none_of(keyword(parts, "format"), known);
    });
  }

  void add_arrays(int rule, const Case& parts) {
    auto [least, most] = count_range(parts, "Items");
    int64_t prefix = 0;
    for (const Json* items : keyword(parts, "prefixItems")) prefix = std::max(prefix, std::ssize(*items));
    if (prefix > 0 && Schema::of_item(parts, prefix).empty()) most = std::min(most, std::max(prefix, least));

    // The items that `contains` asks for come first.
    std::vector<AllOf> spelled;
    spelled.reserve(prefix);
    for (int64_t i = 0; i < prefix; ++i) spelled.push_back(Schema::of_item(parts, i));
    AllOf rest = Schema::of_item(parts, prefix);
    for (const Json* part : parts) {
      const Json* wanted = member(*part, "contains");
      if (wanted == nullptr) continue;
      const int64_t count = part->contains("minContains") ? count_range({part}, "Contains").first : 1;
      const int64_t cap = count_range({part}, "Contains").second;
      if (count > kMaxSpelledItems) refuse("'minContains' above {} is not supported", kMaxSpelledItems);
      if (count > cap) return;
      while (std::ssize(spelled) < count) spelled.push_back(Schema::of_item(parts, prefix));
      for (int64_t i = 0; i < count; ++i) spelled[i].push_back(wanted);
      least = std::max(least, count);
      if (cap == kUnbounded) continue;
      if (keyword(parts, "contains").size() > 1) refuse("'maxContains' beside another 'contains' is not supported");
      for (int64_t i = cap; i < std::ssize(spelled); ++i) spelled[i].push_back(schema_.negation(*wanted));
      while (std::ssize(spelled) < std::min(cap, kMaxSpelledItems)) spelled.push_back(rest);
      rest.push_back(schema_.negation(*wanted));
    }
    if (least > most) return;

    if (most > 1 && std::ranges::any_of(keyword(parts, "uniqueItems"), [](const Json* x) { return *x == true; })) {
      const auto values = spelled.empty() ? few_values(rest) : std::nullopt;
      if (values) return add_list(rule, "[]", *values, -1, least, most);
      if (!outlined_ || !spelled.empty() || !are_free_strings(rest)) {
        refuse("'uniqueItems' can be enforced only for items from an enum or a range of at most {} integers{}",
               kMaxSpelledItems, outlined_ ? ", and for strings without pattern, format or maxLength" : "");
      }
      outline_.values[rule].unique_strings = true;
    }

    if (least == 0) rules_.extend(rule, {literal("[]")});
    if (most == 0) return;
    if (spelled.empty()) spelled.push_back(rest);
    const int64_t count = std::min(std::ssize(spelled), most);
    std::vector<int>& items = outline_.values[rule].items;
    items.push_back(value(rest));
    for (int64_t i = 0; i < count; ++i) items.push_back(value(spelled[i]));
    const std::string close = literal("]");
    int tail = more(value(rest), std::max<int64_t>(least - count, 0), most < kUnbounded ? most - count : most, close);
    for (int64_t i = count - 1; i > 0; --i) {
      tail = rules_.add({literal(","), space_, value(spelled[i]), tail});
      if (i >= least) rules_.extend(tail, {space_, close});
    }
    rules_.extend(rule, {literal("["), space_, value(spelled[0]), tail});
  }

  // Adds properties whose names are not declared: those that match `pattern`, or with none, any.
  // Returns the rule for their values.
  int add_extras(int rule, const Case& parts, const std::vector<std::string>& declared, const std::string* pattern) {
    AllOf key = keyword(parts, "propertyNames");
    Json own{{"type", "string"}};
    if (pattern != nullptr) own["pattern"] = *pattern;
    const bool apart = pattern == nullptr && key.empty();
    if (apart) own[kExcluded] = declared;
    key.push_back(schema_.keep(std::move(own)));

    // The value satisfies every schema that its name might fall under.
    AllOf schemas;
    for (const Json* part : parts) {
      const Json* patterns = member(*part, "patternProperties");
      const Json* others = member(*part, "additionalProperties");
      const bool matched = pattern != nullptr && patterns != nullptr && patterns->contains(*pattern);
      if (others != nullptr && !matched) schemas.push_back(others);
      if (patterns == nullptr) continue;
      for (const auto& [other, inner] : patterns->items()) {
        if (pattern == nullptr || may_overlap(*pattern, other)) schemas.push_back(&inner);
      }
    }
    for (const std::string& name : declared) {
      if (apart || !schema_.allows(key, name)) continue;
      std::ranges::copy(schema_.of_property(parts, name), std::back_inserter(schemas));
    }
    rules_.extend(rule, {value(key), literal(":"), space_, value(schemas)});
    return value(schemas);
  }

  void add_objects(int rule, const Case& parts) {
    std::vector<std::string> names;
    std::set<std::string> seen, required, patterns;
    bool declares = false;
    for (const Json* properties : keyword(parts, "properties")) {
      for (const auto& [name, inner] : properties->items()) {
        declares = declares || inner != false;
        if (seen.insert(name).second) names.push_back(name);
      }
    }
    for (const Json* list : keyword(parts, "required")) {
      for (const std::string name : *list) {
        required.insert(name);
        if (seen.insert(name).second) names.push_back(name);
      }
    }
    for (const Json* each : keyword(parts, "patternProperties")) {
      for (const auto& entry : each->items()) patterns.insert(entry.key());
    }

    std::vector<Element> elements;
    for (const std::string& name : names) {
      const bool allowed = schema_.allows(keyword(parts, "propertyNames"), name);
      const int content = allowed ? value(schema_.of_property(parts, name)) : rules_.add();
      outline_.values[rule].properties.emplace(hash_of(name), content);
      elements.push_back({{literal(Json(name).dump() + ":"), space_, content}, required.contains(name)});
    }

    // As in vLLM, an object that declares properties gets others only if the schema invites them.
    const auto [least, most] = count_range(parts, "Properties");
    const AllOf others = keyword(parts, "additionalProperties");
    const bool closed = std::ranges::any_of(others, [](const Json* x) { return *x == false; });
    const bool open = !closed && (!others.empty() || (!declares && patterns.empty()) || least > std::ssize(names));
    const int extra = open || !patterns.empty() ? rules_.add() : -1;
    if (extra >= 0 && least > std::ssize(names) + 1) {
      refuse("'minProperties' cannot be enforced if it needs two or more properties that are not declared");
    }
    std::vector<int>& undeclared = outline_.values[rule].other_properties;
    if (open) undeclared.push_back(add_extras(extra, parts, names, nullptr));
    for (const std::string& pattern : patterns) undeclared.push_back(add_extras(extra, parts, names, &pattern));
    add_list(rule, "{}", elements, extra, least, most);
  }

  const Json& root_;
  Schema schema_;
  Rules rules_;
  StringRules strings_;
  int space_;
  bool outlined_;
  Outline outline_;  // its values are named by their rules
  int any_integer_ = -1, any_number_ = -1;
  std::map<AllOf, int> values_;
  std::vector<std::pair<int, AllOf>> pending_;
  std::map<std::tuple<std::set<std::string>, int64_t, int64_t>, int> known_strings_;
};

}  // namespace

std::string schema_to_ebnf(const Json& schema, const std::optional<std::string>& whitespace, int64_t max_whitespace,
                           Outline* outline) {
  Converter converter(schema, whitespace, max_whitespace, outline != nullptr);
  std::string ebnf = converter.ebnf();
  if (outline != nullptr) *outline = converter.take_outline();
  return ebnf;
}

}  // namespace quire::grammar
