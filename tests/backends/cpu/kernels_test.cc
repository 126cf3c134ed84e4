// What the conformance suite's random inputs cannot cover: every code and every rounding tie.
#include "backends/cpu/kernels.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <numeric>

#include "backends/cpu/backend.h"

namespace plait::cpu {
namespace {

constexpr float kShortfall = 0x1p112F;

TEST(Kernels, WidenEveryFiniteE4M3Code) {
  std::array<uint8_t, 256> codes{};
  std::iota(codes.begin(), codes.end(), 0);
  for (const Kernels* kernels : runnable_kernels()) {
    std::array<uint16_t, 256> widened{};
    kernels->widen_e4m3(codes.data(), codes.size(), widened.data());
    for (const uint8_t code : codes) {
      if (std::isnan(e4m3_to_float(code))) continue;
      EXPECT_EQ(bf16_to_float(widened[code]) * kShortfall, e4m3_to_float(code))
          << kernels->name << ", code " << int{code};
    }
  }
}

TEST(Kernels, QuantiseEveryBF16AsTheScalarConversionDoes) {
  for (const Kernels* kernels : runnable_kernels()) {
    for (const float range : {kE4M3Max, 3.0F}) {
      for (uint16_t bits = 0; bits <= float_to_bf16(range); ++bits) {
        const std::array<uint16_t, 3> x{bits, static_cast<uint16_t>(bits | 0x8000U),
                                        float_to_bf16(range)};
        std::array<uint16_t, 3> out{};
        const float scale = kernels->quantize(x.data(), x.size(), out.data());
        ASSERT_EQ(scale, range / kE4M3Max);
        for (size_t i = 0; i < x.size(); ++i) {
          ASSERT_EQ(bf16_to_float(out[i]) / kShortfall,
                    e4m3_to_float(float_to_e4m3(bf16_to_float(x[i]) * (1 / scale))))
              << kernels->name << ", " << bf16_to_float(x[i]) << " of " << range;
        }
      }
    }
  }
}

#ifdef __x86_64__
TEST(Options, TheWidestInstructionSetComesFirst) {
  const std::vector<std::string> names = instruction_sets();
  EXPECT_EQ(names.back(), "SSE2");
  if (__builtin_cpu_supports("avx512bw")) {
    EXPECT_TRUE(names.front().starts_with("AVX3")) << names.front();
  }
}
#endif

TEST(Options, ThoseThatCannotBeMetAreRefused) {
  EXPECT_THROW(make_backend({.threads = -1}), ConfigError);
  try {
    make_backend({.instruction_set = "MMX"});
    FAIL() << "MMX was accepted";
  } catch (const ConfigError& error) {
    EXPECT_NE(std::string(error.what()).find(instruction_sets().front()), std::string::npos);
  }
}

}  // namespace
}  // namespace plait::cpu
