// The exactness promise: a request's tokens and logprobs have the same bits however it is served.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "engine/rig.h"

namespace plait::test {
namespace {

// Prompts end around page boundaries, and answers cross them.
std::vector<Request> cast() {
  return {
      random_request(1, 140, {.seed = 1, .logprobs = 3}),
      random_request(63, 135, {.temperature = 0, .logprobs = 20, .prompt_logprobs = 2}),
      random_request(64, 70, {.top_k = 20, .top_p = 0.95F, .seed = 3, .logprobs = 0}),
      random_request(65, 130, {.temperature = 0.7F, .min_p = 0.05F, .seed = 4}),
      random_request(130, 0, {.prompt_logprobs = 1}),
      random_request(190, 70, {.top_p = 0.8F, .seed = 6, .logprobs = 1, .prompt_logprobs = 0}),
      random_request(1020, 10, {.seed = 7, .logprobs = 5, .prompt_logprobs = 1}),
  };
}

constexpr int kLongest = 1030;
constexpr EngineOptions kRoomy{
    .max_model_len = kLongest, .max_num_seqs = 8, .max_num_batched_tokens = 2048};

using Setting = std::tuple<Target, TinyModel>;

class SameBits : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    if (const auto reason = why_unavailable(target(), std::get<TinyModel>(GetParam())))
      GTEST_SKIP() << *reason;
    rig_.emplace(target(), std::get<TinyModel>(GetParam()));
  }

  static Target target() { return std::get<Target>(GetParam()); }

  // Each request by itself, in one chunk, without graphs.
  const std::vector<Transcript>& alone() {
    static std::map<Setting, std::vector<Transcript>> known;
    std::vector<Transcript>& transcripts = known[GetParam()];
    if (transcripts.empty()) {
      Engine engine(rig_->backend, *rig_->model,
                    {.max_num_seqs = 1,
                     .max_num_batched_tokens = 1024,
                     .enforce_eager = true,
                     .enable_prefix_caching = false});
      for (const Request& request : cast()) transcripts.push_back(run_alone(engine, request));
    }
    return transcripts;
  }

  // Runs the cast together, with `extras` ahead of it.
  EngineStats expect_same(const EngineOptions& options, std::vector<Request> extras = {}) {
    const std::vector<Transcript>& expected = alone();
    const size_t first = extras.size();
    for (const Request& request : cast()) extras.push_back(request);
    Engine engine(rig_->backend, *rig_->model, options);
    EXPECT_EQ(engine.memory().graphs > 0, target() != Target::kCpu && !options.enforce_eager);
    const std::vector<Transcript> got = run_together(engine, extras);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_EQ(first_difference(got[first + i], expected[i]), "") << "request " << i;
    }
    return engine.stats();
  }

  std::optional<Rig> rig_;
};

// Equal garbage would pass all the other tests.
TEST_P(SameBits, TheAnswersAreWorthComparing) {
  const std::vector<Request> requests = cast();
  for (size_t i = 0; i < requests.size(); ++i) {
    const Request& request = requests[i];
    const Transcript& answer = alone()[i];
    ASSERT_EQ(answer.error, "");
    ASSERT_EQ(answer.tokens.size(), *request.max_tokens);
    ASSERT_EQ(answer.scores.size(), request.sampling.logprobs ? answer.tokens.size() : 0);
    ASSERT_EQ(answer.prompt_scores.size(),
              request.sampling.prompt_logprobs ? request.prompt.size() - 1 : 0);
    std::set<float> logprobs;
    const auto expect_scored = [&](const std::vector<TokenScore>& scores, const int32_t* token) {
      for (const TokenScore& score : scores) {
        ASSERT_EQ(score.actual.token, *token++);
        ASSERT_TRUE(std::isfinite(score.actual.logprob));
        logprobs.insert(score.actual.logprob);
      }
    };
    expect_scored(answer.scores, answer.tokens.data());
    expect_scored(answer.prompt_scores, request.prompt.data() + 1);
    EXPECT_GE(logprobs.size(), (answer.scores.size() + answer.prompt_scores.size()) * 9 / 10);
  }
}

TEST_P(SameBits, OneAfterAnother) {
  EngineOptions options = kRoomy;
  options.max_num_seqs = 1;
  expect_same(options);
}

TEST_P(SameBits, Together) { expect_same(kRoomy); }

TEST_P(SameBits, TogetherWithoutGraphs) {
  EngineOptions options = kRoomy;
  options.enforce_eager = true;
  expect_same(options);
}

// The crowd thins out step by step, so the cast meets every size of batch.
TEST_P(SameBits, InACrowd) {
  constexpr int kCrowd = 140;
  std::vector<Request> crowd(kCrowd);
  for (int i = 0; i < kCrowd; ++i)
    crowd[i] = random_request(1 + i % 5, 3 + 120 / (i + 4), {.seed = i});
  EngineOptions options = kRoomy;
  options.max_num_seqs = kCrowd + 8;
  expect_same(options, crowd);
}

TEST_P(SameBits, AtOtherChunkSizes) {
  for (const int rows : {72, 200}) {
    SCOPED_TRACE(rows);
    EngineOptions options = kRoomy;
    options.max_num_batched_tokens = rows;
    expect_same(options);
  }
}

// Without prompt logprobs, a model may leave rows out of its upper layers.
TEST_P(SameBits, WhetherOrNotThePromptIsScored) {
  Request request = cast().back();
  request.sampling.prompt_logprobs.reset();
  Transcript expected = alone().back();
  expected.prompt_scores.clear();
  for (const int rows : {64, 2048}) {
    EngineOptions options = kRoomy;
    options.max_num_batched_tokens = rows;
    Engine engine(rig_->backend, *rig_->model, options);
    EXPECT_EQ(first_difference(run_alone(engine, request), expected), "") << "chunks of " << rows;
    EXPECT_EQ(first_difference(run_alone(engine, request), expected), "") << "from the cache";
  }
}

TEST_P(SameBits, UnderPreemption) {
  const int state_blocks = rig_->model->state_layout().state_blocks();
  EngineOptions options = kRoomy;
  options.max_num_batched_tokens = 100;  // Replays then take more than one step.
  // Two long answers grow to fill the cache, and push out the cast, who are younger.
  options.num_gpu_blocks_override = std::max(state_blocks + 17, 4 * state_blocks + 9);
  const EngineStats stats = expect_same(
      options, {random_request(60, 300, {.seed = 1}), random_request(62, 300, {.seed = 2})});
  EXPECT_GT(stats.preemptions, 0);
}

// Three conversations over one system prompt, turn by turn. Their turns end around page boundaries.
std::vector<Request> conversations() {
  const std::vector<int32_t> system = random_request(140, 0).prompt;
  std::vector<Request> requests;
  for (const int length : {191, 192, 193, 400}) {
    for (int key = 1; key <= 3; ++key) {
      Request request = random_request(400, length == 191 ? 200 : 70, {.seed = key, .logprobs = 2});
      std::ranges::copy(system, request.prompt.begin());
      request.prompt.resize(length);
      if (length == 193 && key == 2) request.sampling.prompt_logprobs = 0;
      if (key == 1) request.sampling.repetition_penalty = 1.5F;  // It reads the cached tokens too.
      requests.push_back(request);
    }
  }
  return requests;
}

TEST_P(SameBits, FromThePrefixCacheUnderAnyPressure) {
  const std::vector<Request> requests = conversations();
  EngineOptions options{.max_model_len = 470, .max_num_seqs = 8, .max_num_batched_tokens = 200};
  std::vector<Transcript> expected;
  {
    EngineOptions uncached = options;
    uncached.enable_prefix_caching = false;
    Engine engine(rig_->backend, *rig_->model, uncached);
    for (const Request& request : requests) expected.push_back(run_alone(engine, request));
    EXPECT_EQ(engine.stats().cached_tokens, 0);
  }
  const auto together_then_in_turn = [&] {
    Engine engine(rig_->backend, *rig_->model, options);
    const std::vector<Transcript> got = run_together(engine, requests);
    for (size_t i = 0; i < requests.size(); ++i) {
      EXPECT_EQ(first_difference(got[i], expected[i]), "") << "together, request " << i;
      EXPECT_EQ(first_difference(run_alone(engine, requests[i]), expected[i]), "")
          << "request " << i;
    }
    return engine.stats();
  };
  const EngineStats roomy = together_then_in_turn();
  // Only the pages that differ, each prompt's last one, and the prompt that is scored.
  EXPECT_EQ(roomy.prompt_tokens - roomy.cached_tokens, 1328 + 624);

  const StateLayout& layout = rig_->model->state_layout();
  options.num_gpu_blocks_override = 3 * layout.state_blocks() + (layout.state_blocks() > 0 ? 9 : 8);
  const EngineStats cramped = together_then_in_turn();
  EXPECT_GT(cramped.preemptions, 0);
  EXPECT_GT(cramped.cached_tokens, 0);
  EXPECT_LT(cramped.cached_tokens, roomy.cached_tokens);

  if (target() == Target::kCpu) return;
  options.kv_offloading_size = std::ldexp(200.0 * layout.block_bytes(), -30);
  const EngineStats offloaded = together_then_in_turn();
  EXPECT_GT(offloaded.restored_blocks, 0);
  EXPECT_GT(offloaded.cached_tokens, cramped.cached_tokens);
}

// Blocks that held FP32 state are then pages, whose BF16 halves may be NaN.
TEST_P(SameBits, OnceEveryBlockHasHeldSomethingElse) {
  const Request probe = random_request(37, 40, {.seed = 1, .logprobs = 5});
  const int blocks = 3 * rig_->model->state_layout().state_blocks() + 12;
  Engine engine(rig_->backend, *rig_->model,
                {.max_model_len = 400, .max_num_seqs = 3, .num_gpu_blocks_override = blocks});
  const Transcript first = run_alone(engine, probe);
  for (int round = 0; round < 4; ++round) {
    run_together(engine, {random_request(70 + 90 * round, 2), random_request(330 - round, 2),
                          random_request(5 + round, 2)});
    EXPECT_EQ(first_difference(run_alone(engine, probe), first), "");
  }
}

using SameBitsOnTheCpu = SameBits;

TEST_P(SameBitsOnTheCpu, WithMoreThreads) {
  alone();
  rig_.emplace(target(), std::get<TinyModel>(GetParam()), 3);
  expect_same(kRoomy);
}

std::string name_of(const testing::TestParamInfo<Setting>& info) {
  const auto [target, model] = info.param;
  return test::name_of(target) + "_" + test::name_of(model);
}

const auto kModels =
    testing::Values(TinyModel::kHybridMoeFp8, TinyModel::kDenseBf16, TinyModel::kDeepSeek);

INSTANTIATE_TEST_SUITE_P(, SameBits,
                         testing::Combine(testing::Values(Target::kCpu, Target::kCpuAsGpu,
                                                          Target::kCuda, Target::kCudaPortable,
                                                          Target::kXpu),
                                          kModels),
                         name_of);

INSTANTIATE_TEST_SUITE_P(, SameBitsOnTheCpu,
                         testing::Combine(testing::Values(Target::kCpu), kModels), name_of);

}  // namespace
}  // namespace plait::test
