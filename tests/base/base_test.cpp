#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cmath>
#include <limits>
#include <vector>

#include "base/dtype.h"
#include "base/error.h"
#include "base/thread_pool.h"

namespace quire {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A format by its definition. Codes are little-endian, as in a checkpoint.
struct Format {
  DType type;
  int mantissa_bits;
  int bias;
  uint32_t largest;  // the code of the largest finite value
  uint32_t sign;

  double value(uint32_t code) const {
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  }

  float widen(uint32_t code) const {
    float result = 0;
    to_floats(&code, type, {&result, 1});
    return result;
  }

  uint32_t narrow(float number) const {
    uint32_t code = 0;
    from_floats({&number, 1}, type, &code);
    return code;
  }
};

constexpr Format kE4m3 = {DType::e4m3, 3, 7, 0x7e, 0x80};
constexpr Format kE5m2 = {DType::e5m2, 2, 15, 0x7b, 0x80};
constexpr Format kF16 = {DType::f16, 10, 15, 0x7bff, 0x8000};
constexpr Format kBf16 = {DType::bf16, 7, 127, 0x7f7f, 0x8000};

TEST(DType, EveryFiniteCodeHasItsValueAndComesBack) {
  for (const Format& format : {kE4m3, kE5m2, kF16, kBf16}) {
    SCOPED_TRACE(format_as(format.type));
    for (uint32_t code = 0; code <= format.largest; ++code) {
      ASSERT_EQ(format.widen(code), format.value(code)) << code;
      ASSERT_EQ(format.widen(code | format.sign), -format.value(code)) << code;
      ASSERT_EQ(format.narrow(format.widen(code)), code);
      ASSERT_EQ(format.narrow(-format.widen(code)), code | format.sign);
    }
  }
}

TEST(DType, RoundsToNearestAndTiesToEven) {
  for (const Format& format : {kE4m3, kE5m2, kF16, kBf16}) {
    SCOPED_TRACE(format_as(format.type));
    // The 16-bit formats round from their largest value up to infinity by the same rule.
    for (uint32_t code = 0; code < format.largest + (is_fp8(format.type) ? 0 : 1); ++code) {
      const auto tie = static_cast<float>((format.value(code) + format.value(code + 1)) / 2);
      ASSERT_EQ(format.narrow(std::nextafter(tie, 0.0F)), code);
      ASSERT_EQ(format.narrow(tie), code + code % 2);
      ASSERT_EQ(format.narrow(std::nextafter(tie, kInfinity)), code + 1);
    }
  }
}

TEST(DType, SixteenBitsKeepInfinitiesAndNans) {
  for (const Format& format : {kF16, kBf16}) {
    SCOPED_TRACE(format_as(format.type));
    EXPECT_EQ(format.widen(format.largest + 1), kInfinity);
    EXPECT_EQ(format.widen(format.narrow(-kInfinity)), -kInfinity);
    EXPECT_EQ(format.widen(format.narrow(std::numeric_limits<float>::max())), kInfinity);
    for (uint32_t code = format.largest + 2; code < format.sign; ++code) {
      ASSERT_TRUE(std::isnan(format.widen(code)) && std::isnan(format.widen(code | format.sign))) << code;
    }
    // Only dropped bits make this one a NaN.
    EXPECT_TRUE(std::isnan(format.widen(format.narrow(std::bit_cast<float>(0x7f800001)))));
  }
}

TEST(DType, F7E4m3SaturatesAndKeepsNan) {
  for (const float large : {449.0F, 464.0F, 480.0F, 1e30F, kInfinity}) {
    EXPECT_EQ(e4m3_to_float(float_to_e4m3(large)), 448);
    EXPECT_EQ(e4m3_to_float(float_to_e4m3(-large)), -448);
  }
  EXPECT_TRUE(std::isnan(e4m3_to_float(0x7f)) && std::isnan(e4m3_to_float(0xff)));
  EXPECT_TRUE(std::isnan(e4m3_to_float(float_to_e4m3(std::nanf("")))));
}

TEST(DType, F7E5m2SaturatesAndKeepsNan) {
  // 61440 is the tie that would round to infinity.
  for (const float large : {57345.0F, 61440.0F, 65536.0F, 1e30F, kInfinity}) {
    EXPECT_EQ(e5m2_to_float(float_to_e5m2(large)), 57344);
    EXPECT_EQ(e5m2_to_float(float_to_e5m2(-large)), -57344);
  }
  EXPECT_EQ(e5m2_to_float(0x7c), kInfinity);
  EXPECT_EQ(e5m2_to_float(0xfc), -kInfinity);
  for (const uint8_t code : {0x7d, 0x7e, 0x7f, 0xfd, 0xfe, 0xff}) {
    EXPECT_TRUE(std::isnan(e5m2_to_float(code))) << int{code};
    EXPECT_TRUE(std::isnan(e5m2_to_float(float_to_e5m2(e5m2_to_float(code))))) << int{code};
  }
  EXPECT_TRUE(std::isnan(e5m2_to_float(float_to_e5m2(std::bit_cast<float>(0x7f800001)))));
}

TEST(DType, ArraysNeedNoAlignment) {
  const std::array<float, 3> values = {1.5F, -0.25F, 448};
  for (const DType type : {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2}) {
    std::array<uint8_t, 14> bytes = {};
    std::array<float, 3> back = {};
    from_floats(values, type, &bytes[1]);
    to_floats(&bytes[1], type, back);
    EXPECT_EQ(back, values);
    EXPECT_EQ(bytes[0] | bytes[1 + 3 * size_of(type)], 0);
  }
}

TEST(ThreadPool, RunsEachIndexOnceAndSharesNoWorkerNumber) {
  for (const int size : {1, 2, 5}) {
    ThreadPool pool(size);
    EXPECT_EQ(pool.size(), size);
    std::vector<std::atomic<int>> busy(size);
    std::atomic<int> clashes = 0;
    for (int loop = 0; loop < 3000; ++loop) {
      std::vector<int> runs(loop % 37);
      pool.for_each(std::ssize(runs), [&](int64_t index, int worker) {
        clashes += busy.at(worker)++;
        ++runs.at(index);
        --busy[worker];
      });
      ASSERT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
    }
    EXPECT_EQ(clashes, 0);
  }
}

TEST(ThreadPool, SleepingWorkersJoinIn) {
  ThreadPool pool(4);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::atomic<int> arrived = 0;
  std::atomic<int> met = 0;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  pool.for_each(4, [&](int64_t, int) {
    ++arrived;
    while (arrived < 4 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    if (arrived == 4) ++met;
  });
  EXPECT_EQ(met, 4);
}

TEST(ThreadPool, OthersTakeTheShareOfAWorkerThatIsHeldUp) {
  ThreadPool pool(3);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  for (const int slow : {0, 10, 20}) {
    std::atomic<int> ended = 0;
    int ended_before_slow = 0;
    pool.for_each(30, [&](int64_t index, int) {
      while (index == slow && ended < 29 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      if (const int before = ended++; index == slow) ended_before_slow = before;
    });
    EXPECT_EQ(ended_before_slow, 29);
  }
}

TEST(ThreadPool, RethrowsAndStaysUsable) {
  for (const int size : {1, 3}) {
    ThreadPool pool(size);
    const auto failing = [](int64_t index, int) {
      if (index % 10 == 7) fail("task {}", index);
    };
    EXPECT_THROW(pool.for_each(100, failing), Error);
    std::atomic<int64_t> sum = 0;
    pool.for_each(100, [&](int64_t index, int) { sum += index; });
    EXPECT_EQ(sum, 4950);
  }
}

TEST(ThreadPool, CountsNoMoreCoresThanTheMachineHas) {
  EXPECT_GE(available_cores(), 1);
  EXPECT_LE(available_cores(), static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace
}  // namespace quire
