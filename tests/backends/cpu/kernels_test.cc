// What the conformance suite's random inputs cannot cover: every code and every rounding tie.
#include "backends/cpu/kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/backend.h"

namespace plait::cpu {
namespace {

using Codes = std::array<uint16_t, kHalfPanel>;

TEST(Kernels, QuantiseEveryBF16AsTheScalarConversionDoes) {
  for (const Kernels& kernels : runnable_kernels()) {
    for (const float range : {kE4M3Max, 3.0F}) {
      for (uint16_t bits = 0; bits <= float_to_bf16(range); ++bits) {
        const std::array<uint16_t, 3> x{bits, static_cast<uint16_t>(bits | 0x8000U),
                                        float_to_bf16(range)};
        Codes out{};
        const float scale = kernels.quantize_e4m3(x.data(), x.size(), {}, out.data());
        ASSERT_EQ(scale, range / kE4M3Max);
        for (size_t i = 0; i < x.size(); ++i) {
          ASSERT_EQ(bf16_to_float(out[i]),
                    e4m3_to_float(float_to_e4m3(bf16_to_float(x[i]) * (1 / scale))))
              << kernels.name << ", " << bf16_to_float(x[i]) << " of " << range;
        }
      }
    }
  }
}

TEST(Kernels, StaticRulesRoundToEvenAndSaturateForEveryBF16) {
  for (const Kernels& kernels : runnable_kernels()) {
    for (int bits = 0; bits <= 0xffff; ++bits) {
      const auto x = static_cast<uint16_t>(bits);
      const float scaled = bf16_to_float(x) * 4;
      if (std::isnan(scaled)) continue;
      Codes out{};
      kernels.quantize_e4m3(&x, 1, {InputRule::kStatic, 0.25F}, out.data());
      ASSERT_EQ(bf16_to_float(out[0]), e4m3_to_float(float_to_e4m3(scaled))) << kernels.name;
      kernels.quantize_int8(&x, 1, {InputRule::kStatic, 0.25F, -7}, out.data());
      ASSERT_EQ(out[0] - kInt8InputOffset, std::clamp(std::nearbyint(scaled) - 7, -128.0F, 127.0F))
          << kernels.name << ", " << scaled;
    }
  }
}

TEST(Kernels, ANaNIsNotQuantisedToANumber) {
  const std::array<uint16_t, 3> x{float_to_bf16(1), float_to_bf16(NAN), float_to_bf16(2)};
  for (const Kernels& kernels : runnable_kernels()) {
    Codes out{};
    EXPECT_TRUE(std::isnan(kernels.quantize_int8(x.data(), x.size(), {}, out.data())));
    EXPECT_TRUE(std::isnan(kernels.quantize_e4m3(x.data(), x.size(), {}, out.data())));
  }
}

#ifdef __x86_64__
TEST(Options, TheWidestInstructionSetComesFirst) {
  const std::vector<std::string> names = instruction_sets();
  EXPECT_EQ(names.back(), "SSE2");
  if (__builtin_cpu_supports("avx512bw")) {
    EXPECT_TRUE(names.front() == "AMX" || names.front().starts_with("AVX3")) << names.front();
  }
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi2")) {
    EXPECT_EQ(std::ranges::count(names, "AVX3_BF16"), 1);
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
