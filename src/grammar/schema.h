#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "grammar/keywords.h"
#include "text/pattern.h"

namespace quire::grammar {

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

  // Each object in the document that is used as a schema.
  AllOf subschemas;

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
