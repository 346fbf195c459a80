#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "backend/backend.h"

namespace quire {

struct SelftestOptions {
  enum class Matrix : uint8_t { none, pairwise, full };

  bool gpu = true;
  std::optional<KernelTier> tier;  // empty: each that the device can run
  bool ops = true;                 // the op suite
  std::string filter;              // only its cases whose names contain this
  Matrix matrix = Matrix::pairwise;
  std::filesystem::path table;  // if given, a Markdown file whose support table is written anew
};

// Checks this machine's kernels against float64 references, and prints what it finds. True if all passed.
// The op suite can run once in a process, which must link the objects of quire_selftest_cases.
bool run_selftest(const SelftestOptions& options);

}  // namespace quire
