#include "grammar/numbers.h"

#include <algorithm>
#include <map>
#include <string>
#include <tuple>

namespace quire::grammar {
namespace {

using Wide = __int128;

constexpr int kWholeDigits = 19;  // as many as a 64-bit integer has
constexpr int kDefaultPlaces = 9, kMaxPlaces = 17;

Wide power(int exponent) {
  Wide out = 1;
  while (exponent-- > 0) out *= 10;
  return out;
}

Wide gcd(Wide a, Wide b) { return b == 0 ? a : gcd(b, a % b); }

// The least whole number of 10^-places that passes a lower bound; `limit` or more if that is out of reach.
Wide least_above(Decimal value, bool exclusive, int places, Wide limit) {
  int shift = value.exponent + places;
  for (; shift > 0; --shift) {
    if (value.digits > limit || value.digits < -limit) break;
    value.digits *= 10;
  }
  const Wide unit = power(std::min(-shift, 30)), rest = value.digits % unit;
  return value.digits / unit + (rest > 0 || (rest == 0 && exclusive) ? 1 : 0);
}

// Writes multiples of `step` in fixed point, digit by digit.
class Digits {
 public:
  Digits(Rules& rules, int places, Wide step) : rules_(rules), places_(places), step_(step) {}

  // For 0 <= low.
  int between(Wide low, Wide high) {
    const int rule = rules_.add();
    for (int count = places_ + 1; count <= places_ + kWholeDigits; ++count) {
      const Wide first = count == places_ + 1 ? 0 : power(count - 1);
      const int rest = digits(count, std::max(low, first), std::min(high, power(count) - 1), 0);
      if (rest >= 0) rules_.extend(rule, {rest});
    }
    return rule;
  }

 private:
  // The last `count` digits, which read as x in [low, high] with x + carried a multiple. -1 if there are none.
  int digits(int count, Wide low, Wide high, Wide carried) {
    if (low + (step_ - (low + carried) % step_) % step_ > high) return -1;
    const auto [known, added] = known_.try_emplace({count, low, high, carried}, -1);
    if (!added) return known->second;
    const int rule = known->second = rules_.add();
    if (count <= places_ && low == 0 && carried == 0) rules_.extend(rule, {});  // zeros at the end may be left off
    if (count == 0) return rule;

    const Wide unit = power(count - 1);
    std::map<int, std::string> by_rest;
    for (int digit = 0; digit < 10; ++digit) {
      const Wide base = unit * digit;
      const int rest =
          digits(count - 1, std::max<Wide>(low - base, 0), std::min(high - base, unit - 1), (carried + base) % step_);
      if (rest >= 0) by_rest[rest] += static_cast<char>('0' + digit);
    }
    for (const auto& [rest, allowed] : by_rest) {
      rules_.extend(rule, {fmt::format("{}[{}]", count == places_ ? R"("." )" : "", allowed), rest});
    }
    return rule;
  }

  Rules& rules_;
  int places_;
  Wide step_;
  std::map<std::tuple<int, Wide, Wide, Wide>, int> known_;
};

}  // namespace

Decimal Decimal::parse(std::string_view json_number) {
  Decimal out;
  const size_t mark = json_number.find_first_of("eE");
  if (mark != std::string_view::npos) out.exponent = std::stoi(std::string(json_number.substr(mark + 1)));
  bool fraction = false;
  for (const char byte : json_number.substr(0, mark)) {
    fraction = fraction || byte == '.';
    if (byte < '0') continue;
    out.digits = out.digits * 10 + (byte - '0');
    if (fraction) --out.exponent;
  }
  if (out.digits == 0) return {};
  for (; out.digits % 10 == 0; ++out.exponent) out.digits /= 10;
  if (json_number.starts_with('-')) out.digits = -out.digits;
  return out;
}

bool Decimal::is_multiple_of(const Decimal& step) const {
  if (exponent < step.exponent) return digits == 0;  // `digits` does not end in 0
  Wide rest = digits % step.digits;
  for (int i = step.exponent; i < exponent; ++i) rest = rest * 10 % step.digits;
  return rest == 0;
}

int add_numbers(Rules& rules, const NumberRange& range) {
  if (range.lower.empty() && range.upper.empty() && range.steps.empty()) {
    return rules.add({std::string(range.integer ? R"(("0" | "-"? [1-9] [0-9]{0,18}))"
                                                : R"("-"? ("0" | [1-9] [0-9]{0,18}) ("." [0-9]{1,17})?)"
                                                  R"( ([eE] [+\-]? [0-9]{1,2})?)")});
  }
  int places = 0;
  for (const Decimal& step : range.steps) places = std::max(places, -step.exponent);
  if (range.steps.empty() && !range.integer) {
    places = kDefaultPlaces;
    for (const auto* bounds : {&range.lower, &range.upper}) {
      for (const auto& bound : *bounds) places = std::clamp(1 - bound.value.exponent, places, kMaxPlaces);
    }
  }
  const Wide max_step = power(kWholeDigits);
  Wide step = 1;
  for (const Decimal& each : range.steps) {
    const Wide scaled = least_above(each, false, places, max_step);
    if (places <= kMaxPlaces && scaled < max_step) step *= scaled / gcd(step, scaled);
    if (places > kMaxPlaces || std::max(scaled, step) >= max_step) refuse("'multipleOf' has too many digits");
  }
  if (range.integer) step /= gcd(step, power(std::exchange(places, 0)));

  const Wide limit = power(kWholeDigits + places) - 1;
  Wide low = -limit, high = limit;
  for (const auto& [value, exclusive] : range.lower) low = std::max(low, least_above(value, exclusive, places, limit));
  for (const auto& [value, exclusive] : range.upper) {
    high = std::min(high, -least_above({-value.digits, value.exponent}, exclusive, places, limit));
  }
  Digits digits(rules, places, step);
  const int rule = rules.add({digits.between(std::max<Wide>(low, 0), high)});
  rules.extend(rule, {literal("-"), digits.between(std::max<Wide>(-high, 1), -low)});
  return rule;
}

}  // namespace quire::grammar
