// `quire selftest` without the rest of Quire, for a short build while working on kernels.
//
// Usage: selftest_main [device=cuda|cpu] [tier=sm80|sm90] [ops=on|off] [filter=TEXT] [matrix=none|pairwise|full]
//                      [table=FILE]
//
// The defaults are the GPU, each tier that it can run, the whole op suite and the pairwise cover.
//   selftest_main filter=Attend matrix=none                   attention's cases of the op suite
//   selftest_main ops=off matrix=full table=docs/support.md   the whole matrix
//   compute-sanitizer --tool racecheck selftest_main ops=off  the pairwise cover
#include <cstdio>
#include <string_view>

#include "selftest/selftest.h"

int main(int argc, char** argv) {
  using quire::KernelTier;
  using Matrix = quire::SelftestOptions::Matrix;
  quire::SelftestOptions options;
  for (int i = 1; i < argc; ++i) {
    const std::string_view word = argv[i];
    const std::string_view value = word.substr(word.find('=') + 1);
    if (word == "device=cuda" || word == "device=cpu") {
      options.gpu = value == "cuda";
    } else if (word == "tier=sm80" || word == "tier=sm90") {
      options.tier = value == "sm80" ? KernelTier::sm80 : KernelTier::sm90;
    } else if (word == "ops=on" || word == "ops=off") {
      options.ops = value == "on";
    } else if (word == "matrix=none" || word == "matrix=pairwise" || word == "matrix=full") {
      options.matrix = value == "none" ? Matrix::none : value == "full" ? Matrix::full : Matrix::pairwise;
    } else if (word.starts_with("filter=")) {
      options.filter = value;
    } else if (word.starts_with("table=")) {
      options.table = value;
    } else {
      std::fprintf(stderr, "unknown argument %s: see the top of tests/backend/selftest_main.cpp\n", argv[i]);
      return 2;
    }
  }
  return quire::run_selftest(options) ? 0 : 1;
}
