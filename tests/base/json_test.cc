#include "base/json.h"

#include <gtest/gtest.h>

#include "base/error.h"

namespace plait {
namespace {

TEST(Json, DepthIsBounded) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(parse_json(nested(256)).is_array());
  EXPECT_THROW(parse_json(nested(257)), Error);
  EXPECT_THROW(parse_json(nested(100000)), Error);
}

TEST(Json, KeepsOrderKindsAndLargeNumbers) {
  constexpr const char* kText = R"({"b":[1,-1,1.0,18446744073709551615],"a":{"":null},"c":"\n"})";
  EXPECT_EQ(parse_json(kText).dump(), kText);
  EXPECT_EQ(parse_json("[100000000000000000000]")[0], 1e20);
}

}  // namespace
}  // namespace plait
