#include "sampling/params.h"

#include <gtest/gtest.h>

#include <cmath>

#include "base/error.h"

namespace plait {
namespace {

std::string refused_field(const SamplingParams& params) {
  try {
    validate(params);
  } catch (const RequestError& error) {
    return error.param();
  }
  return "none";
}

TEST(SamplingParams, RefusalsNameTheField) {
  EXPECT_EQ(refused_field({.temperature = -0.1F}), "temperature");
  EXPECT_EQ(refused_field({.temperature = INFINITY}), "temperature");
  EXPECT_EQ(refused_field({.top_k = -2}), "top_k");
  EXPECT_EQ(refused_field({.top_p = 0}), "top_p");
  EXPECT_EQ(refused_field({.top_p = NAN}), "top_p");
  EXPECT_EQ(refused_field({.min_p = 1.5F}), "min_p");
  EXPECT_EQ(refused_field({.logprobs = kMaxTopLogprobs + 1}), "logprobs");
  EXPECT_EQ(refused_field({.prompt_logprobs = -1}), "prompt_logprobs");
  EXPECT_EQ(refused_field({.temperature = 0, .top_k = -1, .min_p = 1, .logprobs = 0}), "none");
}

TEST(SamplingParams, TheKeyFollowsTheSeedAndTheChoice) {
  const uint64_t key = sampler_settings({.seed = 7}, 1).key;
  EXPECT_EQ(sampler_settings({.seed = 7}, 2).key, key);
  EXPECT_EQ(sampler_settings({}, 7).key, key);
  EXPECT_NE(sampler_settings({.seed = 8}, 1).key, key);
  EXPECT_NE(sampler_settings({.seed = 7, .choice = 1}, 1).key, key);
}

TEST(SamplingParams, SpellingsOfOffAndGreedyBecomeOne) {
  const SamplerSettings settings = sampler_settings({.temperature = 1e-30F, .top_k = -1}, 0);
  EXPECT_EQ(settings.temperature, 0);
  EXPECT_EQ(settings.top_k, 0);
  EXPECT_EQ(settings.logprobs, kNoLogprobs);
}

}  // namespace
}  // namespace plait
