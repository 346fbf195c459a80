// Times the ops that make a product's input, at the widths of Llama-3.1-8B.
#include "bench.h"

namespace quire {
namespace {

void run(Bench& bench) {
  Backend& backend = bench.backend();
  const Buffer wide = bench.random_buffer(DType::bf16, int64_t{kMaxTokens} * 2 * kMlp);
  const Buffer weights = bench.random_buffer(DType::f32, kHidden);
  const Buffer codes = backend.allocate(int64_t{kMaxTokens} * kMlp);
  const Buffer scales = backend.allocate(codes.bytes() / kScaleGroup * int64_t{sizeof(float)});

  const auto time_format = [&](const char* name, ActFormat format) {
    const auto out = [&](int tokens, int width) {
      return Activation{
          .values = codes.view(DType::e4m3, tokens, width), .scales = scales.as<float>(), .format = format};
    };
    bench.by_tokens(fmt::format("add_norm, {}", name), [&](int tokens, int) {
      const Tensor rows = wide.view(DType::bf16, kMaxTokens, kHidden);
      backend.add_norm({.delta = rows.slice(0, tokens),
                        .residual = rows.slice(kMaxTokens, tokens),
                        .weight = weights.as<float>(),
                        .eps = 1e-5F,
                        .out = out(tokens, kHidden)});
    });
    bench.by_tokens(fmt::format("silu_mul, {}", name), [&](int tokens, int) {
      backend.silu_mul({.in = wide.view(DType::bf16, tokens, int64_t{2} * kMlp), .out = out(tokens, kMlp)});
    });
  };
  Bench::print_token_counts();
  time_format("static", kStatic);
  time_format("by token", {ActFormat::fp8_token});
  time_format("by group", {ActFormat::fp8_group});
}

}  // namespace
}  // namespace quire

int main(int argc, char** argv) { return quire::run_bench(argc, argv, quire::run); }
