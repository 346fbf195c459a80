#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "text/pattern.h"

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

const Json* member(const Json& object, const std::string& key);
std::vector<const Json*> keyword(const AllOf& schemas, const std::string& key);
int types_of(const Case& parts);

// The strictest of a pair of counting keywords, such as minItems and maxItems.
std::pair<int64_t, int64_t> count_range(const Case& parts, const std::string& noun);

// Whether JSON Schema takes them for the same: 1 and 1.0, or objects in different orders.
bool same(const Json& a, const Json& b);

// The logic of one JSON Schema document. It may leave out values that the schema allows, but never adds one.
class Schema {
 public:
  // Throws RequestError if the document is not a valid schema.
  explicit Schema(const Json& root);

  std::vector<Case> cases(const AllOf& schemas);
  bool allows(const AllOf& schemas, const Json& value);

  // The values that a case names with const or enum and also allows; nothing if it names none.
  std::optional<std::vector<const Json*>> listed_values(const Case& parts);

  AllOf of_property(const Case& parts, const std::string& name);
  static AllOf of_item(const Case& parts, size_t index);

  const Json* negation(const Json& schema);
  const Json* keep(Json schema);

  // Keywords whose negation was left out, to explain a schema that ends up allowing nothing.
  std::set<std::string> left_out;

  // Whether a keyword stands beside $ref, anyOf or the like, where xgrammar's own converter would not see it.
  bool has_hidden_keywords = false;

 private:
  void check(const Json& schema, const std::string& path, std::vector<const Json*>& pending);
  const Json& resolve(const std::string& reference) const;
  const std::vector<Case>& cases_of(const Json& schema);
  std::vector<Case> expand(const Json& schema);
  std::vector<Case> exactly_one(const Json& branches);
  void multiply(std::vector<Case>& cases, const std::vector<Case>& factor);
  void append(std::vector<Case>& cases, const std::vector<Case>& more);
  Case certain_parts(const AllOf& schemas);
  bool disjoint(const Case& a, const Case& b, int depth);
  bool case_allows(const Case& parts, const Json& value, bool listed);
  bool matches(const std::string& pattern, const std::string& text);
  void spend(size_t steps);

  const Json& root_;
  std::deque<Json> kept_;
  std::map<const Json*, std::optional<std::vector<Case>>> cases_;  // nothing while being worked out
  std::map<const Json*, const Json*> negations_;
  std::map<std::string, text::Pattern> patterns_;
  size_t steps_ = 0;
  int depth_ = 0;
};

}  // namespace quire::grammar
