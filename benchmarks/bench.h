#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/cuda_backend.h"

// What the programs that time GPU ops share. Ops run on random data, replayed in a graph.
namespace quire {

// Llama-3.1-8B's widths.
inline constexpr int kHidden = 4096;
inline constexpr int kMlp = 14336;
inline constexpr std::array kTokenCounts{1, 8, 64, 256, 512, 1064, 2048, 8192};
inline constexpr int kMaxTokens = kTokenCounts.back();
inline constexpr ActFormat kStatic{ActFormat::fp8_static, 0.02F};

class Bench {
 public:
  static constexpr int kRepeats = 16;

  explicit Bench(const cuda::Options& options) : backend_(cuda::make_backend(options)) {
    fmt::println("{}, tier {}; microseconds", backend_->info().name, backend_->info().tier);
  }

  Backend& backend() const { return *backend_; }

  // Normal numbers, repeating with a period that fits no tile.
  std::vector<std::byte> random_bytes(DType type, int64_t count) {
    std::vector<float> values(std::min<int64_t>(count, 100'003));
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(random_);
    std::vector<std::byte> bytes(count * size_of(type));
    from_floats(values, type, bytes.data());
    for (size_t done = values.size() * size_of(type); done < bytes.size(); done *= 2) {
      std::copy_n(bytes.data(), std::min(done, bytes.size() - done), &bytes[done]);
    }
    return bytes;
  }

  Buffer random_buffer(DType type, int64_t count) {
    Buffer buffer = backend_->allocate(count * size_of(type));
    const std::vector<std::byte> piece = random_bytes(type, std::min<int64_t>(count, 16'000'057));
    for (int64_t done = 0; done < buffer.bytes(); done += std::ssize(piece)) {
      backend_->upload(buffer.as<std::byte>() + done, piece.data(), std::min(std::ssize(piece), buffer.bytes() - done));
    }
    return buffer;
  }

  // The median of five replays, for one op.
  double time(const std::function<void(int repeat)>& op) {
    op(0);
    const Graph graph = backend_->capture([&] {
      for (int repeat = 0; repeat < kRepeats; ++repeat) op(repeat);
    });
    const std::unique_ptr<Fence> done = backend_->make_fence();
    std::array<double, 5> times{};
    for (double& time : times) {
      graph();  // keeps the device busy while the timed one is launched
      done->record();
      graph();
      done->wait();
      const auto start = std::chrono::steady_clock::now();
      done->record();
      done->wait();
      time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / kRepeats;
    }
    std::ranges::sort(times);
    return times[2];
  }

  static void print_token_counts() {
    fmt::print("{:32}", "tokens");
    for (const int tokens : kTokenCounts) fmt::print("{:8}", tokens);
    fmt::println("");
  }

  void by_tokens(const std::string& name, const std::function<void(int tokens, int repeat)>& op) {
    fmt::print("{:32}", name);
    for (const int tokens : kTokenCounts) fmt::print("{:8.1f}", time([&](int repeat) { op(tokens, repeat); }));
    fmt::println("");
  }

 private:
  std::unique_ptr<Backend> backend_;
  std::mt19937 random_;
};

// A program's `main`. The argument `sm80` chooses that tier, and `invariant` batch-invariant mode.
inline int run_bench(int argc, char** argv, const std::function<void(Bench&)>& run, cuda::Options options = {}) {
  try {
    const auto has = [&](std::string_view word) { return std::ranges::count(std::span(argv, argc), word) > 0; };
    if (has("sm80")) options.tier = KernelTier::sm80;
    options.batch_invariant = has("invariant");
    Bench bench(options);
    run(bench);
    return 0;
  } catch (const std::exception& error) {
    fmt::println(stderr, "{}", error.what());
    return 1;
  }
}

}  // namespace quire
