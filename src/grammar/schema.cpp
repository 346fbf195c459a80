#include "grammar/schema.h"

#include <algorithm>
#include <bit>
#include <charconv>

#include "grammar/rules.h"

namespace quire::grammar {
namespace {

constexpr size_t kMaxSteps = 5'000'000;
constexpr size_t kMaxCases = 4096;
constexpr int kMaxDepth = 256;

bool is_names(const Json& value) { return value.is_array() && std::ranges::all_of(value, &Json::is_string); }

// Kept schemas refer to others by address, where a copy would lose what is known of them. No client's JSON is binary.
Json link(const Json& schema) { return Json::binary({}, std::bit_cast<uintptr_t>(&schema)); }
const Json& follow(const Json& schema) {
  return schema.is_binary() ? *std::bit_cast<const Json*>(schema.get_binary().subtype()) : schema;
}

Json object(const std::string& key, Json value) {
  Json out = Json::object();
  out[key] = std::move(value);
  return out;
}

Json typed(const char* type, const std::string& key, Json value) {
  Json out = object(key, std::move(value));
  out["type"] = type;
  return out;
}

Json lacking(const std::string& name) { return typed("object", "properties", object(name, false)); }

}  // namespace

Schema::Schema(const Json& root) : root_(root) {
  std::set<const Json*> seen;
  for (AllOf pending{&root}; !pending.empty();) {
    const Json* schema = pending.back();
    pending.pop_back();
    if (seen.insert(schema).second) check(*schema, schema == &root ? "#" : "$ref", pending);
  }
}

void Schema::spend(size_t steps) {
  steps_ += steps;
  if (steps_ > kMaxSteps) refuse("it is too complex to work out");
}

void Schema::check(const Json& schema, const std::string& path, AllOf& pending) {
  spend(1 + path.size() / 64);
  if (schema.is_boolean()) return;
  if (!schema.is_object()) refuse("{:?} must be a schema (an object or a boolean), not {}", path, schema.type_name());
  subschemas.push_back(&schema);
  for (const auto& entry : schema.items()) {
    const std::string& key = entry.key();
    const Json& value = entry.value();
    const auto expect = [&](bool met, std::string_view form) {
      if (!met) refuse("'{}' at {:?} must be {}", key, path, form);
    };
    if (key == "type" && named_types(value) == 0) refuse("unknown type {:.100} at {:?}", value.dump(), path);
    if (among(" $dynamicRef $recursiveRef ", key)) refuse("'{}' is not supported", key);
    if (among(" $ref pattern format ", key)) expect(value.is_string(), "a string");
    if (key == "$ref") pending.push_back(&resolve(value.get<std::string>()));
    if (key == "required") expect(is_names(value), "an array of strings");
    if (key == "uniqueItems") expect(value.is_boolean(), "a boolean");
    if (among(" enum allOf anyOf oneOf ", key)) expect(value.is_array() && !value.empty(), "a non-empty array");
    if (among(kNumbers, key)) expect(value.is_number(), "a number");
    if (key == "multipleOf") expect(value > 0, "above 0");
    if (among(kCounts, key)) expect(type_of(value) == kInteger && value >= 0, "a whole number, 0 or more");
    if (among(kCounts, key) && key.starts_with("min")) expect(value < kUnbounded - 1, "less than 2147483646");
    if (among(kOneSchema, key)) check(value, fmt::format("{}/{}", path, key), pending);
    const bool dependent = among(" dependentRequired dependencies ", key);
    if (!dependent && !among(kSchemaList, key) && !among(kSchemaMap, key)) continue;
    among(kSchemaList, key) ? expect(value.is_array(), "an array") : expect(value.is_object(), "an object");
    for (const auto& [name, inner] : value.items()) {
      if (key == "dependentRequired") expect(is_names(inner), "an object of arrays of strings");
      if (!dependent || !is_names(inner)) check(inner, fmt::format("{}/{}/{:.64}", path, key, name), pending);
    }
  }
}

const Json& Schema::resolve(const std::string& reference) const {
  if (reference != "#" && !reference.starts_with("#/")) {
    refuse("$ref {:?} is not supported: it must be a JSON pointer into this schema, such as \"#/$defs/name\"",
           reference.substr(0, 200));
  }
  std::string pointer;
  for (size_t at = 1; at < reference.size(); ++at) {
    uint8_t byte = reference[at];
    if (byte == '%' && at + 2 < reference.size()) {
      const char* digits = &reference[at + 1];
      if (std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) at += 2;
    }
    pointer += static_cast<char>(byte);
  }
  try {
    return root_.at(Json::json_pointer(pointer));
  } catch (const Json::exception&) {
    refuse("$ref {:?} points at nothing", reference.substr(0, 200));
  }
}

const Json* Schema::keep(Json schema) {
  spend(20);
  return &kept_.emplace_back(std::move(schema));
}

void Schema::append(std::vector<Case>& cases, const std::vector<Case>& more) {
  for (const Case& parts : more) spend(1 + parts.size());
  cases.insert(cases.end(), more.begin(), more.end());
  if (cases.size() > kMaxCases) refuse("its anyOf, oneOf, not and if combine in more than {} ways", kMaxCases);
}

void Schema::multiply(std::vector<Case>& cases, const std::vector<Case>& factor) {
  std::vector<Case> product;
  for (const Case& left : cases) {
    for (const Case& right : factor) {
      spend(1 + (left.size() + 1) * (right.size() + 1));
      Case both = left;
      std::ranges::copy_if(right, std::back_inserter(both), [&](auto* p) { return std::ranges::count(left, p) == 0; });
      if (types_of(both) != 0) append(product, {both});
    }
  }
  cases = std::move(product);
}

std::vector<Case> Schema::cases(const AllOf& schemas) {
  std::vector<Case> out(1);
  for (const Json* schema : schemas) multiply(out, cases_of(*schema));
  return out;
}

const std::vector<Case>& Schema::cases_of(const Json& schema) {
  const Json& target = follow(schema);
  auto [entry, added] = cases_.try_emplace(&target);
  std::optional<std::vector<Case>>& known = entry->second;
  if (known) return *known;
  if (!added) refuse("a $ref leads back to itself, with no object or array between");
  if (++depth_ > kMaxDepth) refuse("its references are nested more than {} deep", kMaxDepth);
  known = expand(target);
  --depth_;
  return *known;
}

std::vector<Case> Schema::expand(const Json& schema) {
  if (schema.is_boolean()) return std::vector<Case>(schema.get<bool>() ? 1 : 0);
  std::vector<Case> out{{&schema}};
  for (const auto& [key, value] : schema.items()) {
    std::vector<Case> either;
    if (key == "$ref") {
      multiply(out, cases_of(resolve(value.get<std::string>())));
    } else if (key == "allOf") {
      for (const Json& inner : value) multiply(out, cases_of(inner));
    } else if (key == "anyOf") {
      for (const Json& inner : value) append(either, cases_of(inner));
      multiply(out, either);
    } else if (key == "oneOf") {
      multiply(out, exactly_one(value));
    } else if (key == "not") {
      multiply(out, cases_of(*negation(value)));
    } else if (key == "if") {
      AllOf met = keyword({&schema}, "then"), unmet = keyword({&schema}, "else");
      met.push_back(&value);
      unmet.push_back(negation(value));
      append(either, cases(met));
      append(either, cases(unmet));
      multiply(out, either);
    } else if (among(" dependentRequired dependentSchemas dependencies ", key)) {
      for (const auto& [name, inner] : value.items()) {
        either = cases({keep(object("required", Json::array({name}))),
                        inner.is_array() ? keep(object("required", inner)) : &inner});
        append(either, {{keep(object("properties", object(name, false)))}});
        multiply(out, either);
      }
    }
  }
  if (const Json* rest = member(schema, "unevaluatedProperties")) {
    for (Case& parts : out) {
      if (!keyword(parts, "additionalProperties").empty()) continue;
      Json closed = object("additionalProperties", rest->is_boolean() ? *rest : link(*rest));
      for (const char* key : {"properties", "patternProperties"}) {
        for (const Json* names : keyword(parts, key)) {
          spend(names->size() * (1 + names->size() / 64));
          for (const auto& entry : names->items()) closed[key][entry.key()] = true;
        }
      }
      parts.push_back(keep(std::move(closed)));
    }
  }
  return out;
}

std::vector<Case> Schema::exactly_one(const Json& branches) {
  std::vector<Case> certain, out;
  for (const Json& branch : branches) certain.push_back(certain_parts({&branch}));
  for (size_t i = 0; i < branches.size(); ++i) {
    AllOf only{&branches[i]};
    const AllOf declared = keyword(certain[i], "properties");
    for (size_t j = 0; j < branches.size(); ++j) {
      if (i == j || disjoint(certain[i], certain[j], 0)) continue;
      // The cheapest way to fail another branch is to lack a property that only it knows.
      const Json* failure = nullptr;
      for (const Json* names : keyword(certain[j], "required")) {
        for (const Json& name : *names) {
          if (failure != nullptr || declared.empty() || !keyword(declared, name).empty()) continue;
          if (std::ranges::none_of(keyword(certain[i], "required"), [&](auto* own) { return holds(*own, name); })) {
            failure = keep(lacking(name));
          }
        }
      }
      only.push_back(failure != nullptr ? failure : negation(branches[j]));
    }
    append(out, cases(only));
  }
  return out;
}

// The schemas that hold whichever branches are taken.
Case Schema::certain_parts(const AllOf& schemas) {
  Case parts;
  const auto add = [&](const Json& schema) {
    spend(1 + parts.size());
    if (std::ranges::count(parts, &follow(schema)) == 0) parts.push_back(&follow(schema));
  };
  for (const Json* schema : schemas) add(*schema);
  for (size_t i = 0; i < parts.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows
    const Json& part = *parts[i];
    if (const Json* reference = member(part, "$ref")) add(resolve(reference->get<std::string>()));
    if (const Json* all = member(part, "allOf")) std::ranges::for_each(*all, add);
  }
  return parts;
}

// True only if no value can satisfy both.
bool Schema::disjoint(const Case& a, const Case& b, int depth) {
  Case both = a;
  both.insert(both.end(), b.begin(), b.end());
  spend(1 + both.size());
  const int types = types_of(both);
  if (types == 0 || std::ranges::any_of(both, [](const Json* part) { return *part == false; })) return true;
  if (const auto left = first_list(a), right = first_list(b); left && right) {
    spend(left->size() * right->size() / 8);
    return std::ranges::none_of(
        *left, [&](const Json* x) { return std::ranges::any_of(*right, [&](const Json* y) { return same(*x, *y); }); });
  }
  if (types != kObject || depth > 1) return false;
  for (const Json* names : keyword(both, "required")) {
    for (const Json& name : *names) {
      if (disjoint(certain_parts(of_property(a, name)), certain_parts(of_property(b, name)), depth + 1)) return true;
    }
  }
  return false;
}

// A value fails a schema by failing any one of its keywords.
const Json* Schema::negation(const Json& linked) {
  static const std::map<std::string, std::pair<const char*, const char*>> kOpposites{
      {"minimum", {"number", "exclusiveMaximum"}},
      {"maximum", {"number", "exclusiveMinimum"}},
      {"exclusiveMinimum", {"number", "maximum"}},
      {"exclusiveMaximum", {"number", "minimum"}},
      {"minLength", {"string", "maxLength"}},
      {"maxLength", {"string", "minLength"}},
      {"minItems", {"array", "maxItems"}},
      {"maxItems", {"array", "minItems"}},
      {"minProperties", {"object", "maxProperties"}},
      {"maxProperties", {"object", "minProperties"}}};
  const Json& schema = follow(linked);
  const Json*& known = negations_[&schema];
  if (known != nullptr) return known;
  if (schema.is_boolean()) return known = keep(!schema.get<bool>());

  Json ways = Json::array();
  const auto failing = [](const Json& inner) { return object("not", link(inner)); };
  for (const auto& [key, value] : schema.items()) {
    spend(1 + 20 * value.size());
    if (key == "type") {
      Json others = Json::array();
      for (const auto& [name, types] : kTypeNames) {
        if ((types & named_types(value)) == 0) others.push_back(name);
      }
      ways.push_back(object("type", others));
    } else if (key == "const" || key == "enum") {
      ways.push_back(object(kExcluded, key == "enum" ? value : Json::array({value})));
    } else if (const auto opposite = kOpposites.find(key); opposite != kOpposites.end()) {
      const double shift = key.starts_with("min") ? -1 : 1;
      const Json bound = among(kCounts, key) ? Json(value.get<double>() + shift) : value;
      if (among(kNumbers, key) || (bound >= 0 && bound < kUnbounded - 1)) {
        ways.push_back(typed(opposite->second.first, opposite->second.second, bound));
      }
    } else if (key == "required") {
      for (const Json& name : value) ways.push_back(lacking(name));
    } else if (key == "properties") {
      for (const auto& [name, inner] : value.items()) {
        ways.push_back(typed("object", "properties", object(name, failing(inner))));
        ways.back()["required"] = Json::array({name});
      }
    } else if (key == "items" && !schema.contains("prefixItems")) {
      ways.push_back(typed("array", "contains", failing(value)));
    } else if (key == "$ref") {
      ways.push_back(failing(resolve(value.get<std::string>())));
    } else if (key == "not") {
      ways.push_back(link(follow(value)));
    } else if (among(" allOf anyOf oneOf ", key)) {
      Json each = Json::array();
      for (const Json& inner : value) each.push_back(failing(inner));
      ways.push_back(object(key == "allOf" ? "anyOf" : "allOf", std::move(each)));
    } else if (constrains(key)) {
      left_out.insert(key);
    }
  }
  return known = keep(object("anyOf", std::move(ways)));
}

}  // namespace quire::grammar
