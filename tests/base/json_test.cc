#include "base/json.h"

#include <gtest/gtest.h>

#include "base/error.h"

namespace plait {
namespace {

TEST(Json, DepthIsBounded) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(parse_json(nested(256)).is_array());
  EXPECT_THROW(parse_json(nested(257)), Error);
  EXPECT_THROW(parse_json(R"(["\\", )" + nested(257) + "]"), Error);
}

TEST(Json, BracketsInStringsAreNotDepth) {
  const std::string brackets(300, '[');
  EXPECT_EQ(parse_json(R"("\")" + brackets + "\""), "\"" + brackets);
}

}  // namespace
}  // namespace plait
