#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/parsers/format.h"
#include "text/parsers/output_parser.h"

namespace quire {

struct OutputFormat::Parts {
  const parsers::ToolFormat* calls = nullptr;  // null if calls are not looked for
  parsers::Tools tools;
  bool several = true;
  std::optional<std::string> constraint;
  std::vector<std::string_view> answer_markers;  // the openers and closers

  parsers::ReasoningFormat reasoning;
  ReasoningState reasoning_state = ReasoningState::closed;
  std::vector<std::string_view> reasoning_ends;

  std::vector<std::string_view> visible;
};

}  // namespace quire
