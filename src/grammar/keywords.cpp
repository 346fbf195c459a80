#include "grammar/keywords.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "grammar/rules.h"

namespace quire::grammar {

bool among(std::string_view words, const std::string& key) {
  return key.find(' ') == std::string::npos && words.find(" " + key + " ") != std::string_view::npos;
}

bool constrains(const std::string& key) {
  return std::ranges::any_of(std::array{kOneSchema, kSchemaList, kSchemaMap, kCounts, kNumbers, kOthers},
                             [&](std::string_view words) { return among(words, key); });
}

int named_types(const Json& type) {
  int types = 0;
  for (const Json& name : type) {  // a string iterates as itself
    const auto* found = std::ranges::find_if(
        kTypeNames, [&](const auto& known) { return name.is_string() && name.get<std::string>() == known.first; });
    if (found == std::end(kTypeNames)) return 0;
    types |= found->second;
  }
  return type.is_object() ? 0 : types;
}

int type_of(const Json& value) {
  if (value.is_number()) return std::floor(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_null() ? kNull : kBoolean;
}

bool holds(const Json& list, const Json& value) {
  return std::ranges::any_of(list, [&](const Json& each) { return same(each, value); });
}

std::optional<AllOf> first_list(const Case& parts) {
  if (const AllOf constants = keyword(parts, "const"); !constants.empty()) return AllOf{constants[0]};
  const AllOf lists = keyword(parts, "enum");
  if (lists.empty()) return {};
  AllOf values;
  for (const Json& value : *lists[0]) values.push_back(&value);
  return values;
}

const Json* member(const Json& object, const std::string& key) {
  const auto found = object.find(key);
  return found == object.end() ? nullptr : &*found;
}

AllOf keyword(const AllOf& schemas, const std::string& key) {
  AllOf values;
  for (const Json* schema : schemas) {
    if (const Json* value = member(*schema, key)) values.push_back(value);
  }
  return values;
}

int types_of(const Case& parts) {
  int types = kAllTypes;
  for (const Json* type : keyword(parts, "type")) types &= named_types(*type);
  return types;
}

std::pair<int64_t, int64_t> count_range(const Case& parts, const std::string& noun) {
  double least = 0, most = kUnbounded;
  for (const Json* count : keyword(parts, "min" + noun)) least = std::max(least, count->get<double>());
  for (const Json* count : keyword(parts, "max" + noun)) most = std::min(most, count->get<double>());
  return {static_cast<int64_t>(std::min<double>(least, kUnbounded)), static_cast<int64_t>(most)};
}

bool same(const Json& a, const Json& b) {
  if (!a.is_structured() || a.type() != b.type()) return a == b;
  if (a.is_array()) return std::ranges::equal(a, b, same);
  for (const auto& [key, value] : a.items()) {
    const Json* other = member(b, key);
    if (other == nullptr || !same(value, *other)) return false;
  }
  return a.size() == b.size();
}

}  // namespace quire::grammar
