#include "layers/pass.h"

#include <algorithm>

#include "base/error.h"

namespace quire {

InputBuffer::InputBuffer(Backend& backend, DType dtype, int tokens, int64_t width)
    : dtype_(dtype),
      wide_(backend.allocate(tokens * width * size_of(dtype))),
      fp8_(backend.allocate(tokens * width)),
      scales_(backend.allocate(tokens * ceil_div(width, kScaleGroup) * int64_t{sizeof(float)})) {}

Activation InputBuffer::view(ActFormat format, int tokens, int64_t width) const {
  const Tensor wide = wide_.view(dtype_, tokens, width);
  QUIRE_CHECK(wide.bytes() <= wide_.bytes());
  if (format.kind == ActFormat::wide) return {.values = wide};
  return {
      .values = fp8_.view(DType::e4m3, tokens, width), .scales = scales_.as<float>(), .wide = wide, .format = format};
}

Scratch::Scratch(Backend& backend, DType dtype, int tokens, const Widths& widths)
    : dtype(dtype),
      residual(backend.allocate(tokens * widths.hidden * size_of(dtype))),
      delta(backend.allocate(tokens * widths.hidden * size_of(dtype))),
      projected(backend.allocate(tokens * widths.projected * size_of(dtype))),
      queries(backend.allocate(tokens * widths.queries * size_of(dtype))),
      input(backend, dtype, tokens, std::max(widths.hidden, widths.queries)),
      gated(backend, dtype, tokens, widths.gated) {}

AttentionPlan::AttentionPlan(Backend& backend, const AttentionDesc& layer, int seqs, int tokens)
    : layer(layer), workspace(backend.zeroed(backend.attention_workspace(layer, seqs, tokens))) {}

void Pass::plan_attention() const {
  for (const AttentionPlan& plan : plans) {
    backend.plan_attention({.layer = plan.layer, .batch = batch, .tables = tables, .workspace = plan.workspace.data()});
  }
}

}  // namespace quire
