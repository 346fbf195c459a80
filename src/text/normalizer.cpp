#include "text/normalizer.h"

#include "text/utf8.h"

namespace quire::text {
namespace {

using Result = Normalizer::Result;

void run(NormalForm form, Result& result) { result.text = to_normal_form(result.text, form); }

void run(Normalizer::LowerCase, Result& result) { result.text = to_lower_case(result.text); }

void run(const Normalizer::Prepend& step, Result& result) {
  if (!result.text.empty()) result.text.insert(0, step.prefix);
}

void run(const Normalizer::Replace& step, Result& result) {
  // A replacement stands for the last character that it replaces.
  step.pattern.for_each_match(result.text, [&](size_t begin, size_t end) {
    if (begin > 0 || end == 0) return;
    if (step.content.empty() || end > first_character(result.text).size()) result.keeps_start = false;
  });
  result.text = step.pattern.replace(result.text, step.content);
}

void run(Normalizer::Strip step, Result& result) {
  std::string_view text = result.text;
  if (step.left) text = trim_left(text);
  if (text.size() < result.text.size()) result.keeps_start = false;
  if (step.right) text = trim_right(text);
  result.text = std::string(text);
}

}  // namespace

Result Normalizer::apply(std::string_view text) const {
  Result result{std::string(text)};
  for (const auto& step : steps) std::visit([&](const auto& kind) { run(kind, result); }, step);
  return result;
}

}  // namespace quire::text
