// The engine's interface: how requests end, what is refused, and what happens when things break.
#include "engine/engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "engine/rig.h"
#include "runner/runner.h"

namespace plait::test {
namespace {

constexpr EngineOptions kSmall{
    .max_model_len = 256, .max_num_seqs = 2, .max_num_batched_tokens = 64};

class EngineTest : public testing::Test {
 protected:
  Engine& start(const EngineOptions& options = kSmall) {
    return engine_.emplace(rig_.backend, *rig_.model, options);
  }

  void expect_refusal(const EngineOptions& options, const std::string& words) {
    try {
      start(options);
      ADD_FAILURE() << "no refusal with " << words;
    } catch (const ConfigError& error) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, words, error.what());
    }
  }

  void expect_refusal(const Request& request, const std::string& param, const std::string& words) {
    try {
      run_alone(*engine_, request);
      ADD_FAILURE() << "no refusal with " << words;
    } catch (const RequestError& error) {
      EXPECT_EQ(error.param(), param);
      EXPECT_PRED_FORMAT2(testing::IsSubstring, words, error.what());
    }
  }

  TestDevice& device() { return rig_.backend.device(); }

  Rig rig_{Target::kCpuAsGpu, TinyModel::kDenseBf16};
  std::optional<Engine> engine_;
};

TEST_F(EngineTest, AStopTokenIsTheLastOutput) {
  Engine& engine = start();
  Request request = random_request(5, 20, {.seed = 1});
  const std::vector<int32_t> full = run_alone(engine, request).tokens;
  request.stop_token_ids = {full[12], full[7]};
  const Transcript stopped = run_alone(engine, request);
  EXPECT_EQ(stopped.finish, FinishReason::kStop);
  EXPECT_EQ(stopped.tokens, std::vector(full.begin(), full.begin() + 8));
  EXPECT_EQ(engine.stats().generated_tokens, 28);
  EXPECT_EQ(engine.stats().prompt_tokens, 10);
}

TEST_F(EngineTest, WithoutALimitAnAnswerFillsTheContext) {
  Request request = random_request(250, 0);
  request.max_tokens.reset();
  const Transcript answer = run_alone(start(), request);
  EXPECT_EQ(answer.finish, FinishReason::kLength);
  EXPECT_EQ(answer.tokens.size(), 6);
  EXPECT_EQ(engine_->stats().used_blocks, 0);
}

TEST_F(EngineTest, ScoringAnAnswerAsAPromptFindsItsLogprobs) {
  Engine& engine = start();
  Request request = random_request(100, 100, {.seed = 1, .logprobs = 0, .prompt_logprobs = 0});
  const Transcript answer = run_alone(engine, request);
  request.prompt.insert(request.prompt.end(), answer.tokens.begin(), answer.tokens.end());
  request.max_tokens = 0;
  const Transcript scored = run_alone(engine, request);
  ASSERT_EQ(scored.prompt_scores.size(), 199);
  for (size_t i = 0; i < answer.scores.size(); ++i) {
    // The two kinds of row may round differently. Neighbouring rows differ by about 1.
    EXPECT_NEAR(scored.prompt_scores[99 + i].actual.logprob, answer.scores[i].actual.logprob, 0.05);
  }
}

TEST_F(EngineTest, UnseededRequestsDifferUnlessTheEngineIsSeededAlike) {
  EngineOptions options = kSmall;
  options.seed = 5;
  const Request request = random_request(5, 20);
  const auto first = run_together(start(options), {request, request});
  EXPECT_NE(first[0].tokens, first[1].tokens);
  EXPECT_EQ(run_alone(start(options), request).tokens, first[0].tokens);
  EXPECT_NE(run_alone(start(), request).tokens, first[0].tokens);
}

TEST_F(EngineTest, CancellingEndsRunningAndWaitingRequestsAndSparesTheRest) {
  Engine& engine = start();
  const Request bystander = random_request(70, 30, {.seed = 1, .logprobs = 1});
  const Transcript expected = run_alone(engine, bystander);

  std::promise<std::vector<RequestId>> ids;
  std::vector<Request> requests{random_request(5, 200), bystander, random_request(5, 200)};
  requests[0].on_output = [&, known = ids.get_future().share()](const Output&) {
    engine.cancel(known.get()[2]);
    engine.cancel(known.get()[0]);
  };
  auto running = record(requests[0]);
  auto spared = record(requests[1]);
  auto waiting = record(requests[2]);
  ids.set_value(engine.submit_all(requests));

  const Transcript cut = running.get();
  EXPECT_EQ(cut.finish, FinishReason::kCancelled);
  EXPECT_EQ(cut.tokens.size(), 1);
  EXPECT_EQ(waiting.get().finish, FinishReason::kCancelled);
  EXPECT_EQ(first_difference(spared.get(), expected), "");
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.running + stats.waiting + stats.used_blocks, 0);
}

TEST_F(EngineTest, DestructionEndsEveryRequest) {
  std::vector<Request> requests(500, random_request(5, 250));
  auto last = record(requests.back());
  for (Request& request : requests) {
    if (!request.on_output) request.on_output = [](const Output&) {};
  }
  start().submit_all(requests);
  engine_.reset();
  EXPECT_EQ(last.get().finish, FinishReason::kCancelled);
}

TEST_F(EngineTest, ADeviceFaultEndsEveryRequestAndRefusesMore) {
  Engine& engine = start();
  Request breaker = random_request(5, 200);
  breaker.on_output = [&](const Output&) { device().broken = true; };
  for (const Transcript& answer : run_together(engine, {breaker, breaker, breaker})) {
    EXPECT_EQ(answer.finish, FinishReason::kError);
    EXPECT_EQ(answer.error, "the test broke the device");
  }
  EXPECT_EQ(engine.failure(), "the test broke the device");
  EXPECT_THROW(run_alone(engine, breaker), Error);
}

TEST_F(EngineTest, AStallEndsEveryRequestWhileTheLoopIsStillStuck) {
  EngineOptions options = kSmall;
  options.step_timeout = 0.05;
  Engine& engine = start(options);
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_EQ(engine.failure(), std::nullopt) << "Idleness is no stall.";

  device().stuck = true;
  for (const Transcript& answer : run_together(engine, std::vector(3, random_request(5, 200)))) {
    EXPECT_EQ(answer.finish, FinishReason::kError);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "--step-timeout", answer.error);
  }
  EXPECT_NE(engine.failure(), std::nullopt);
  EXPECT_THROW(run_alone(engine, random_request(5, 1)), Error);
  device().stuck = false;
  device().stuck.notify_all();
}

TEST_F(EngineTest, WithoutAPrefixCacheOnlyTwinsShareAndNothingIsKept) {
  EngineOptions options = kSmall;
  options.enable_prefix_caching = false;
  Engine& engine = start(options);
  const Request request = random_request(200, 1);
  Request salted = request;
  salted.cache_salt = "other";
  run_together(engine, {request, request, request, salted});
  EXPECT_EQ(engine.stats().cached_tokens, 2 * 192);
  EXPECT_EQ(engine.stats().cached_blocks, 0);
  run_alone(engine, request);
  EXPECT_EQ(engine.stats().cached_tokens, 2 * 192);
}

TEST_F(EngineTest, SteadyDecodingReplaysGraphsAndCopiesNothing) {
  Engine& engine = start();
  device().copies = device().posed_replays = 0;
  run_alone(engine, random_request(5, 50));
  EXPECT_EQ(device().posed_replays, 49);
  EXPECT_EQ(device().copies, 2);  // The prompt's descriptor, and the first decode step's.
}

TEST_F(EngineTest, TheNextStepIsQueuedBeforeATokenIsDelivered) {
  Engine& engine = start();
  device().posed_replays = 0;
  std::vector<int> queued;
  Request request = random_request(5, 4);
  request.on_output = [&](const Output&) { queued.push_back(device().posed_replays); };
  run_alone(engine, request);
  EXPECT_EQ(queued, (std::vector{1, 2, 3, 3}));
}

TEST_F(EngineTest, BadRequestsAreRefusedWithTheirField) {
  Engine& engine = start();
  expect_refusal(random_request(0, 1), "prompt", "empty");
  expect_refusal(random_request(256, 1), "prompt", "maximum context length is 256 tokens");
  expect_refusal(random_request(200, 57), "max_tokens", "lower max_tokens to 56");
  expect_refusal(random_request(1, INT32_MAX), "max_tokens", "lower max_tokens to 255");
  expect_refusal(random_request(1, -1), "max_tokens", "at least 0");
  expect_refusal(random_request(1, 1, {.top_p = 2}), "top_p", "at most 1");
  expect_refusal({.prompt = {kVocabulary}}, "prompt", "1003");
  expect_refusal({.prompt = {1}, .stop_token_ids = {-1}}, "stop_token_ids", "-1");

  EXPECT_THROW(run_together(engine, {random_request(1, 1), random_request(0, 1)}), RequestError);
  EXPECT_EQ(run_alone(engine, random_request(256, 0)).finish, FinishReason::kLength);
  EXPECT_EQ(engine.stats().prompt_tokens, 256);
}

TEST_F(EngineTest, BadOptionsAreRefusedWithTheirFlag) {
  expect_refusal({.max_model_len = kMaxPositions + 1}, "beyond the model's 2048 positions");
  expect_refusal({.max_model_len = 0}, "--max-model-len must be from 1");
  expect_refusal({.max_num_seqs = 0}, "--max-num-seqs must be from 1");
  expect_refusal({.max_num_batched_tokens = 63}, "--max-num-batched-tokens must be from 64");
  expect_refusal({.max_num_seqs = 65, .max_num_batched_tokens = 64}, "leaves no row");
  expect_refusal({.gpu_memory_utilization = 1.5}, "--gpu-memory-utilization must be");
  expect_refusal({.enable_prefix_caching = false, .kv_offloading_size = 1}, "Drop one of them");
  expect_refusal({.kv_offloading_size = 1e-6}, "holds no prefix");
}

TEST_F(EngineTest, AContextThatDoesNotFitIsRefusedOrFitted) {
  EngineOptions options{
      .max_model_len = kMaxPositions, .max_num_seqs = 2, .max_num_batched_tokens = 64};
  const MemoryReport needs = start(options).memory();
  const size_t room =
      needs.weight_bytes + needs.working_bytes + 5 * rig_.model->state_layout().block_bytes();
  options.gpu_memory_utilization = 0.5;
  device().claimed_memory = {.total_bytes = 2 * room, .free_bytes = size_t{1} << 40};
  expect_refusal(options,
                 "Lower --max-model-len to 320, or raise --gpu-memory-utilization (now 0.5)");

  options.max_model_len.reset();
  EXPECT_EQ(start(options).limits().max_model_len, 320);
  EXPECT_EQ(run_alone(*engine_, random_request(310, 10)).tokens.size(), 10);

  options.num_gpu_blocks_override = 6;
  expect_refusal(options, "Lower it to 5");
  options.num_gpu_blocks_override.reset();
  device().claimed_memory = {.total_bytes = size_t{1} << 40, .free_bytes = 1000};
  expect_refusal(options, "Even a short sequence");
}

TEST(GraphSizes, GrowByHalvesOfPowersOfTwo) {
  EXPECT_EQ(graph_sizes(1), std::vector{1});
  EXPECT_EQ(graph_sizes(50), (std::vector{1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 50}));
}

}  // namespace
}  // namespace plait::test
