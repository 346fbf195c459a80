#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "jinja/budget.h"
#include "jinja/value.h"

namespace quire::jinja {

struct Statement;

// A Jinja template in the environment that Transformers gives to chat templates. It is immutable, so any number of
// threads may render it at once. Both functions throw Error with a message that starts "line N: ".
class Template {
 public:
  explicit Template(std::string_view source);

  // The keys of `variables` are strings.
  std::string render(const Entries& variables, const Limits& limits = {}) const;

 private:
  std::shared_ptr<const std::vector<Statement>> body_;
};

}  // namespace quire::jinja
