#include <fmt/ranges.h>

#include <utility>

#include "base/error.h"
#include "text/parsers/format.h"
#include "text/parsers/output_parser.h"

namespace quire {
namespace parsers {

const ToolFormat &granite(), &hermes(), &llama3_json(), &mistral(), &pythonic(), &qwen3_coder();

namespace {

constexpr std::pair<std::string_view, const ToolFormat& (*)()> kToolFormats[] = {
    {"granite", granite},
    {"granite4", hermes},
    {"granite_toolcall_parser", qwen3_coder},
    {"hermes", hermes},
    {"llama3_json", llama3_json},
    {"llama4_json", llama3_json},
    {"llama4_pythonic", pythonic},
    {"mistral", mistral},
    {"pythonic", pythonic},
    {"qwen3_coder", qwen3_coder},
    {"qwen3_json", hermes},
    {"qwen3_xml", qwen3_coder},
};

constexpr ReasoningFormat kDeepSeek{.start = "<think>", .end = "</think>", .implied = true};

constexpr std::pair<std::string_view, ReasoningFormat> kReasoningFormats[] = {
    {"deepseek_r1", kDeepSeek},
    {"deepseek_v4", kDeepSeek},
    {"granite_thinking_parser", kDeepSeek},
    {"qwen3", {.start = "<think>", .end = "</think>", .call_start = "<tool_call>"}},
};

const auto& look_up(const auto& table, std::string_view name, std::string_view flag) {
  std::vector<std::string_view> known;
  for (const auto& entry : table) {
    if (entry.first == name) return entry.second;
    known.push_back(entry.first);
  }
  fail("{} {} is not supported; the parsers are {}", flag, name, fmt::join(known, ", "));
}

}  // namespace

const ToolFormat& tool_format(std::string_view name) { return look_up(kToolFormats, name, "--tool-call-parser")(); }

const ReasoningFormat& reasoning_format(std::string_view name) {
  return look_up(kReasoningFormats, name, "--reasoning-parser");
}

}  // namespace parsers

void check_tool_parser(std::string_view name) { parsers::tool_format(name); }
void check_reasoning_parser(std::string_view name) { parsers::reasoning_format(name); }

}  // namespace quire
