#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// The keywords of JSON Schema, and ways to read them.
namespace quire::grammar {

using Json = nlohmann::ordered_json;

// Schemas that must all hold.
using AllOf = std::vector<const Json*>;

// A way to satisfy a schema: schemas whose own keywords must all hold. What they say with $ref, allOf, anyOf, oneOf,
// not, if and the dependent keywords has been worked in.
using Case = AllOf;

// Bits of a set of types. A number is kInteger or kFraction.
enum Type : uint8_t { kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16, kArray = 32, kObject = 64 };

// A keyword of our own, for values that are ruled out. A client's schema cannot hold it, since it is not UTF-8.
inline constexpr const char* kExcluded = "\xFF";

inline constexpr int kAllTypes = 127;
inline constexpr size_t kMaxJsonDepth = 128;

inline constexpr std::pair<std::string_view, int> kTypeNames[] = {
    {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kInteger | kFraction},
    {"string", kString}, {"array", kArray},     {"object", kObject}};

// Keywords by the form of their value.
inline constexpr std::string_view kOneSchema =
    " items additionalProperties unevaluatedProperties unevaluatedItems propertyNames contains not if then else ";
inline constexpr std::string_view kSchemaList = " allOf anyOf oneOf prefixItems ";
inline constexpr std::string_view kSchemaMap = " properties patternProperties dependentSchemas ";
inline constexpr std::string_view kCounts =
    " minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains ";
inline constexpr std::string_view kNumbers = " minimum maximum exclusiveMinimum exclusiveMaximum multipleOf ";
inline constexpr std::string_view kOthers = " pattern required uniqueItems dependentRequired dependencies ";

// `words` has a space on each side of each.
bool among(std::string_view words, const std::string& key);
bool constrains(const std::string& key);

int named_types(const Json& type);  // 0 if one is unknown
int type_of(const Json& value);
bool holds(const Json& list, const Json& value);

// The values of a case's first const, or else of its first enum.
std::optional<AllOf> first_list(const Case& parts);

const Json* member(const Json& object, const std::string& key);
std::vector<const Json*> keyword(const AllOf& schemas, const std::string& key);
int types_of(const Case& parts);

// The strictest of a pair of counting keywords, such as minItems and maxItems.
std::pair<int64_t, int64_t> count_range(const Case& parts, const std::string& noun);

// Whether JSON Schema takes them for the same: 1 and 1.0, or objects in different orders.
bool same(const Json& a, const Json& b);

}  // namespace quire::grammar
