// What a schema says of a given value, property or item.

#include <algorithm>
#include <functional>

#include "grammar/numbers.h"
#include "grammar/schema.h"
#include "text/utf8.h"

namespace quire::grammar {

bool Schema::matches(const std::string& pattern, const std::string& text) {
  spend(10);
  auto found = patterns_.find(pattern);
  if (found == patterns_.end()) found = patterns_.emplace(pattern, text::Pattern::regex(pattern)).first;
  return found->second.occurs_in(text);
}

AllOf Schema::of_property(const Case& parts, const std::string& name) {
  AllOf out;
  for (const Json* part : parts) {
    const size_t before = out.size();
    if (const Json* properties = member(*part, "properties")) {
      spend(1 + properties->size() / 64);
      if (const Json* own = member(*properties, name)) out.push_back(own);
    }
    if (const Json* patterns = member(*part, "patternProperties")) {
      for (const auto& [pattern, inner] : patterns->items()) {
        if (matches(pattern, name)) out.push_back(&inner);
      }
    }
    const Json* others = member(*part, "additionalProperties");
    if (out.size() == before && others != nullptr) out.push_back(others);
  }
  return out;
}

AllOf Schema::of_item(const Case& parts, size_t index) {
  AllOf out;
  for (const Json* part : parts) {
    const Json* prefix = member(*part, "prefixItems");
    const Json* rest = member(*part, part->contains("items") ? "items" : "unevaluatedItems");
    if (prefix != nullptr && index < prefix->size()) {
      out.push_back(&(*prefix)[index]);
    } else if (rest != nullptr) {
      out.push_back(rest);
    }
  }
  return out;
}

std::optional<AllOf> Schema::listed_values(const Case& parts) {
  std::optional<AllOf> values = first_list(parts);
  if (values) std::erase_if(*values, [&](const Json* value) { return !case_allows(parts, *value, true); });
  return values;
}

bool Schema::allows(const AllOf& schemas, const Json& value) {
  return std::ranges::any_of(cases(schemas), [&](const Case& parts) { return case_allows(parts, value, false); });
}

// `listed` says that the value comes from the case's first list.
bool Schema::case_allows(const Case& parts, const Json& value, bool listed) {
  spend(1 + parts.size());
  const auto all = [&](const char* key, auto test) {
    return std::ranges::all_of(keyword(parts, key), [&](const Json* operand) { return test(*operand); });
  };
  const auto within = [&](const char* noun, int64_t count) {
    const auto [least, most] = count_range(parts, noun);
    return least <= count && count <= most;
  };
  const auto in = [&](const Json& list) { return spend(list.size() / 8), holds(list, value); };
  listed = listed && keyword(parts, "const").empty();
  if ((types_of(parts) & type_of(value)) == 0 || !all("const", [&](const Json& x) { return same(x, value); }) ||
      !all("enum", [&](const Json& list) { return std::exchange(listed, false) || in(list); }) ||
      !all(kExcluded, std::not_fn(in))) {
    return false;
  }
  if (value.is_number()) {
    const Decimal number = Decimal::parse(value.dump());
    return all("minimum", [&](const Json& x) { return value >= x; }) &&
           all("maximum", [&](const Json& x) { return value <= x; }) &&
           all("exclusiveMinimum", [&](const Json& x) { return value > x; }) &&
           all("exclusiveMaximum", [&](const Json& x) { return value < x; }) &&
           all("multipleOf", [&](const Json& x) { return number.is_multiple_of(Decimal::parse(x.dump())); });
  }
  if (value.is_string()) {
    const auto& string = value.get_ref<const std::string&>();
    return within("Length", std::ranges::count_if(string, std::not_fn(text::is_continuation))) &&
           all("pattern", [&](const Json& x) { return matches(x, string); });
  }
  if (value.is_array()) {
    const bool repeats_allowed = all("uniqueItems", [](const Json& x) { return x == false; });
    for (size_t i = 0; i < value.size(); ++i) {
      if (!allows(of_item(parts, i), value[i])) return false;
      for (size_t j = 0; j < i && !repeats_allowed; ++j) {
        if (spend(1), same(value[i], value[j])) return false;
      }
    }
    return within("Items", std::ssize(value)) && all("contains", [&](const Json& x) {
             const auto count = std::ranges::count_if(value, [&](const Json& item) { return allows({&x}, item); });
             return within("Contains", count) && (count > 0 || !keyword(parts, "minContains").empty());
           });
  }
  if (!value.is_object()) return true;
  for (const auto& [name, inner] : value.items()) {
    if (!allows(of_property(parts, name), inner) || !allows(keyword(parts, "propertyNames"), name)) return false;
  }
  return within("Properties", std::ssize(value)) && all("required", [&](const Json& names) {
           return std::ranges::all_of(names, [&](const Json& name) { return value.contains(name.get<std::string>()); });
         });
}

}  // namespace quire::grammar
