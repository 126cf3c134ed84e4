#include "engine/router.h"

#include <gtest/gtest.h>

namespace plait {
namespace {

SequenceSpec prompt(int32_t token, int length, const char* scope = "") {
  return {.prompt = std::vector<int32_t>(length, token), .cache_scope = scope};
}

TEST(Router, APrefixOutweighsALoadThatIsSmaller) {
  Router router(2, 1000);
  EXPECT_EQ(router.route(prompt(1, 1024), std::vector{1, 0}), 1);
  EXPECT_EQ(router.route(prompt(1, 1100), std::vector{0, 3}), 1);
  EXPECT_EQ(router.route(prompt(1, 1100, "salted"), std::vector{0, 3}), 0);
  EXPECT_EQ(router.route(prompt(1, 1100), std::vector{0, 5}), 0);
  EXPECT_EQ(router.route(prompt(1, 1100), std::vector{1, 0}), 1);
}

TEST(Router, IdleReplicasTakeTurns) {
  Router router(3, 1000);
  for (int i = 0; i < 7; ++i) EXPECT_EQ(router.route(prompt(i, 200), std::vector{0, 0, 0}), i % 3);
}

TEST(Router, ForgetsWhatACacheCannotStillHold) {
  Router router(2, 16);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(router.route(prompt(i, 1024), std::vector{0, 9}), 0);
  EXPECT_EQ(router.route(prompt(2, 1024), std::vector{1, 0}), 0);
  EXPECT_EQ(router.route(prompt(0, 1024), std::vector{1, 0}), 1);
}

}  // namespace
}  // namespace plait
