#include "selftest/support_table.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <utility>

#include "base/error.h"

namespace quire::test {
namespace {

constexpr std::string_view kBegin = "<!-- support table: begin -->";
constexpr std::string_view kEnd = "<!-- support table: end -->";
constexpr std::string_view kHeader =
    "| Tier | Queries | Cache | Cases passed | Error, wide | Error, FP8 | Head sizes | Block sizes | Refused | Device "
    "|\n"
    "|---|---|---|---|---|---|---|---|---|---|\n";

std::string passed(const std::map<int, Tally>& sizes) {
  std::string list;
  for (const auto& [size, tally] : sizes) {
    if (tally.failed == 0) list += fmt::format("{}{}", list.empty() ? "" : ", ", size);
  }
  return list;
}

std::string percent(double error) {
  return error == 0 ? "" : std::isfinite(error) ? fmt::format("{:.2f}%", 100 * error) : "NaN";
}

std::string cells(const SupportRow& row) {
  std::string cases =
      row.cases.run > 0 ? fmt::format("{} of {}", row.cases.run - row.cases.failed, row.cases.run) : "none";
  if (row.skipped > 0) cases += fmt::format(", and {} skipped", row.skipped);
  return fmt::format("{} | {} | {} | {} | {} | {} | {}", cases, percent(row.wide_error), percent(row.fp8_error),
                     passed(row.head_sizes), passed(row.block_sizes), row.refusal, row.device);
}

}  // namespace

SupportTable::SupportTable(std::filesystem::path path) : path_(std::move(path)) {
  const std::fstream file(path_);
  if (!file) fail("cannot open {} to rewrite its support table", path_.string());
  const std::string text = (std::ostringstream() << file.rdbuf()).str();
  const size_t begin = text.find(kBegin);
  const size_t end = text.find(kEnd, begin);
  if (end == std::string::npos) fail("{} needs the lines {} and {} around its table", path_.string(), kBegin, kEnd);
  before_ = text.substr(0, begin + kBegin.size());
  table_ = text.substr(before_.size(), end - before_.size());
  after_ = text.substr(end);
}

void SupportTable::write(const SupportRows& rows) const {
  std::map<std::string, std::string> by_tier;
  for (const auto& [key, row] : rows) {
    const auto& [tier, queries, cache] = key;
    by_tier[tier] += fmt::format("| {} | {} | {} | {} |\n", tier, queries, cache, cells(row));
  }
  std::map<std::string, std::string> old;
  std::istringstream lines(table_);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("| ") && !line.starts_with("| Tier "))
      old[line.substr(2, line.find(' ', 2) - 2)] += line + '\n';
  }
  by_tier.merge(old);

  std::ofstream file(path_);
  file << before_ << "\n\n" << kHeader;
  for (const auto& [tier, text] : by_tier) file << text;
  file << '\n' << after_;
  if (!file.flush()) fail("cannot write {}", path_.string());
}

}  // namespace quire::test
