#include "cuda/gemm/dense_plan.h"

#include <algorithm>
#include <limits>

#include "base/math.h"

namespace quire::cuda {
void (*g_hook)(const sm90::DenseGemm&, sm90::DensePlan&);  // EXPERIMENT
int g_knobs[8];  // EXPERIMENT

sm90::DensePlan plan_dense(const sm90::DenseGemm& gemm, int processors) {
  const int row_bytes = gemm.inputs * size_of(gemm.type);
  sm90::DensePlan best;
  double least = std::numeric_limits<double>::infinity();
  for (int t = 0; t < std::ssize(sm90::kDenseTiles); ++t) {
    const auto [tokens, width] = sm90::kDenseTiles[t];
    if (gemm.gated && width % 32 != 0) continue;
    if (gemm.tokens <= 64 && tokens > 64) continue;
    const int rows = std::min<int>(tokens, round_up(gemm.tokens, 8));
    for (const auto [cm, cn] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
      const int items = ceil_div(gemm.tokens, tokens * cm) * ceil_div(gemm.outputs, width * cn);
      const int waves = ceil_div(items, processors / (cm * cn));
      const int clusters = gemm.tokens > 256 ? std::min(items, processors / (cm * cn)) : ceil_div(items, waves);
      const double tensor = tokens / 64 * std::max(width + 16, 64) * 2 / 1500.;
      const double l2 = clusters * cm * cn * (1.0 * rows / cn + 1.0 * width / cm) * 128 / 6e6;
      const double ingest = (rows + width) * 128 / 75e3;
      const double time = waves * (ceil_div(row_bytes, 128) * (std::max({tensor, l2, ingest}) + 0.1 * l2) + 0.5);
      if (time >= least) continue;
      least = time;
      int depth = 1;
      while (row_bytes % 128 == 0 && depth < 8 && 2 * depth * (rows + width) * 128 <= 32768) depth *= 2;
      best = {.tile = t, .depth = depth, .ring_bytes = 208 * 1024, .cluster_tokens = cm, .cluster_outputs = cn, .clusters = clusters, .period = 32};
    }
  }
  if (g_hook) g_hook(gemm, best);
  return best;
}

}  // namespace quire::cuda
