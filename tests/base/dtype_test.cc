#include "base/dtype.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

namespace plait {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A finite value straight from IEEE 754's definition.
double by_definition(uint32_t bits, int exponent_bits, int mantissa_bits) {
  const auto mantissa = static_cast<double>(bits & ((1U << mantissa_bits) - 1));
  const auto exponent = static_cast<int>((bits >> mantissa_bits) & ((1U << exponent_bits) - 1));
  const int shift = (1 << (exponent_bits - 1)) - 1 + mantissa_bits;
  const double magnitude = exponent == 0
                               ? std::ldexp(mantissa, 1 - shift)
                               : std::ldexp(mantissa + (1 << mantissa_bits), exponent - shift);
  return (bits >> (exponent_bits + mantissa_bits)) != 0 ? -magnitude : magnitude;
}

// Checks each of the first `finite` codes, each midpoint and its two neighbours, in both signs.
template <typename Decode, typename Encode>
void expect_nearest_even(uint32_t finite, uint32_t sign_bit, Decode decode, Encode encode) {
  for (const uint32_t sign : {0U, sign_bit}) {
    for (uint32_t code = sign; code + 1 < sign + finite; ++code) {
      const float low = decode(code);
      const float high = decode(code + 1);
      const float middle = low + (high - low) / 2;
      ASSERT_EQ(encode(low), code);
      ASSERT_EQ(encode(high), code + 1);
      ASSERT_EQ(encode(std::nextafter(middle, low)), code);
      ASSERT_EQ(encode(std::nextafter(middle, high)), code + 1);
      ASSERT_EQ(encode(middle), code + (code & 1U));
    }
  }
}

TEST(DType, EveryF16Decodes) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    const float value = f16_to_float(bits);
    ASSERT_EQ(std::signbit(value), bits >= 0x8000);
    if ((bits & 0x7c00U) != 0x7c00U) {
      ASSERT_EQ(value, by_definition(bits, 5, 10)) << bits;
    } else {
      ASSERT_TRUE((bits & 0x3ffU) == 0 ? std::isinf(value) : std::isnan(value)) << bits;
    }
  }
}

TEST(DType, EveryFiniteBF16Decodes) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    if ((bits & 0x7f80U) == 0x7f80U) continue;
    ASSERT_EQ(bf16_to_float(bits), by_definition(bits, 8, 7)) << bits;
  }
}

TEST(DType, EveryE4M3Decodes) {
  for (uint32_t bits = 0; bits < 0x100; ++bits) {
    if ((bits & 0x7fU) == 0x7fU) {
      ASSERT_TRUE(std::isnan(e4m3_to_float(bits)));
    } else {
      ASSERT_EQ(e4m3_to_float(bits), by_definition(bits, 4, 3)) << bits;
    }
  }
}

TEST(DType, BF16RoundsToNearestEven) {
  expect_nearest_even(0x7f80, 0x8000, bf16_to_float, float_to_bf16);
  EXPECT_EQ(round_to_bf16(std::numeric_limits<float>::max()), kInfinity);
  EXPECT_TRUE(std::isnan(round_to_bf16(std::bit_cast<float>(0x7f800001U))));
  EXPECT_TRUE(std::isnan(round_to_bf16(std::bit_cast<float>(0xffffffffU))));
}

TEST(DType, E4M3RoundsToNearestEvenAndSaturates) {
  expect_nearest_even(0x7f, 0x80, e4m3_to_float, float_to_e4m3);
  EXPECT_EQ(e4m3_to_float(float_to_e4m3(470.0F)), kE4M3Max);
  EXPECT_EQ(e4m3_to_float(float_to_e4m3(-kInfinity)), -kE4M3Max);
  EXPECT_TRUE(std::isnan(e4m3_to_float(float_to_e4m3(std::nanf("")))));
}

TEST(DType, LoadsFromUnalignedArrays) {
  const std::array<uint8_t, 9> bytes{0xff, 0x00, 0x00, 0x00, 0x3c, 0x00, 0x00, 0xc0, 0x3f};
  EXPECT_EQ(load_as_float(&bytes[1], DType::kF32, 1), 1.5F);
  EXPECT_EQ(load_as_float(&bytes[1], DType::kBF16, 3), 1.5F);
  EXPECT_EQ(load_as_float(&bytes[1], DType::kF16, 1), 1.0F);
  EXPECT_EQ(load_as_float(&bytes[1], DType::kF8E4M3, 3), 1.5F);
}

}  // namespace
}  // namespace plait
