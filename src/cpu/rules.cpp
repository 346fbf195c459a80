#include "cpu/rules.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <optional>
#include <utility>

namespace quire::cpu {
namespace {

using Logits = std::span<float>;
using Tokens = std::span<const int32_t>;

constexpr float kRuledOut = -std::numeric_limits<float>::infinity();

bool allows(const uint32_t* mask, size_t token) { return (mask[token / 32] >> token % 32 & 1) != 0; }

bool ends_with(Tokens tokens, Tokens suffix) {
  return suffix.size() <= tokens.size() && std::ranges::equal(tokens.last(suffix.size()), suffix);
}

void penalize(Logits logits, const RowRules& rules, Tokens history, Tokens output, std::vector<int32_t>& counts) {
  if (rules.repetition_penalty == 1 && rules.frequency_penalty == 0 && rules.presence_penalty == 0) return;
  counts.resize(logits.size());
  for (const int32_t token : history) counts[token] = 1;
  for (const int32_t token : output) ++counts[token];
  for (const int32_t token : history) {
    const int in_output = std::exchange(counts[token], 0) - 1;
    if (in_output < 0) continue;
    float& logit = logits[token];
    logit = logit > 0 ? logit / rules.repetition_penalty : logit * rules.repetition_penalty;
    if (in_output > 0) logit -= rules.frequency_penalty * static_cast<float>(in_output) + rules.presence_penalty;
  }
}

void rule_out_bad_words(Logits logits, const RowRules& rules, Tokens output) {
  int32_t begin = 0;
  for (const int32_t end : entries(rules, rules.bad_ends)) {
    const Tokens word = entries(rules, rules.bad_tokens).subspan(begin, end - begin);
    if (ends_with(output, word.first(word.size() - 1))) logits[word.back()] = kRuledOut;
    begin = end;
  }
}

void rule_out_stops(Logits logits, Tokens stops) {
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] == kRuledOut || std::ranges::find(stops, token) != stops.end()) continue;
    for (const int32_t stop : stops) logits[stop] = kRuledOut;
    return;
  }
}

// The next token of the end marker, if the budget is spent.
std::optional<int32_t> thinking_closer(const RowRules& rules, Tokens history) {
  const Tokens end = entries(rules, rules.thinking_end);
  if (rules.thinking_budget < 0 || end.empty()) return std::nullopt;
  const auto start = std::ranges::find_end(history, entries(rules, rules.thinking_start));
  const Tokens thought(start.end(), history.end());
  if (start.empty() || std::ssize(thought) < rules.thinking_budget || !std::ranges::search(thought, end).empty()) {
    return std::nullopt;
  }
  size_t written = end.size() - 1;
  while (!ends_with(thought, end.first(written))) --written;
  return end[written];
}

void keep_only(Tokens kept, Logits from, Logits to) {
  std::ranges::fill(to, kRuledOut);
  for (const int32_t token : kept) to[token] = from[token];
}

}  // namespace

void adjust_row(const AdjustLogitsArgs& args, int64_t index, std::vector<int32_t>& counts) {
  const Logits logits(args.logits.slice(index, 1).as<float>(), args.logits.cols);
  const bool masked = args.mask_of != nullptr && args.mask_of[index] >= 0;
  const uint32_t* mask = masked ? args.masks + args.mask_of[index] * ceil_div(args.logits.cols, 32) : nullptr;
  for (size_t token = 0; masked && token < logits.size(); ++token) {
    if (!allows(mask, token)) logits[token] = kRuledOut;
  }
  if (!args.adjusted) return;

  const int64_t row = args.rows[index];
  const RowRules& rules = args.tables.rules[row];
  const Tokens history(args.tables.tokens + row * args.tables.max_len, args.tables.lengths[row]);
  const Tokens output = history.subspan(std::min<size_t>(rules.prompt_length, history.size()));
  const Logits adjusted(args.adjusted.slice(index, 1).as<float>(), logits.size());

  // This rule undoes all the others.
  if (const auto closer = thinking_closer(rules, history); closer && (!masked || allows(mask, *closer))) {
    return keep_only({&*closer, 1}, logits, adjusted);
  }
  if (rules.allowed.count > 0) {
    keep_only(entries(rules, rules.allowed), logits, adjusted);
  } else {
    std::ranges::copy(logits, adjusted.begin());
  }
  for (int i = 0; i < rules.bias_tokens.count; ++i) {
    adjusted[entries(rules, rules.bias_tokens)[i]] += std::bit_cast<float>(entries(rules, rules.bias_values)[i]);
  }
  penalize(adjusted, rules, history, output, counts);
  rule_out_bad_words(adjusted, rules, output);
  if (std::ssize(history) < rules.min_length) rule_out_stops(adjusted, entries(rules, rules.stop_tokens));
}

}  // namespace quire::cpu
