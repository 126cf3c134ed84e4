// Speculation changes no bit, whatever drafts and however the request is served.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <tuple>

#include "engine/rig.h"

namespace plait::test {
namespace {

constexpr std::string_view kEagle3 = R"({
  "architectures": ["LlamaForCausalLMEagle3"], "vocab_size": 1003, "draft_vocab_size": 900,
  "max_position_embeddings": 2048, "hidden_size": 192, "intermediate_size": 256, "rope_theta": 1000,
  "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
  "eagle_aux_hidden_state_layer_ids": [1, 2, 2]
})";

constexpr std::string_view kDFlash = R"({
  "architectures": ["DFlashDraftModel"], "vocab_size": 1003, "max_position_embeddings": 2048,
  "hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2,
  "num_key_value_heads": 1, "head_dim": 64, "rope_theta": 1000, "sliding_window": 70,
  "layer_types": ["sliding_attention", "full_attention"], "block_size": 16,
  "dflash_config": {"mask_token_id": 1000, "target_layer_ids": [0, 1]}
})";

constexpr std::string_view kDFlash2 = R"({
  "architectures": ["DFlash2DraftModel"], "vocab_size": 1003, "max_position_embeddings": 2048,
  "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2,
  "num_key_value_heads": 1, "head_dim": 128, "rope_theta": 1000, "sliding_window": 70,
  "layer_types": ["sliding_attention"], "is_causal": false,
  "dflash_config": {"block_size": 8, "mask_token_id": 1000, "target_layer_ids": [0, 2],
    "conv_group_size": 16, "conv_kernel_size": 2, "selector_rank": 32, "selector_top_k": 64}
})";

struct Method {
  const char* name;
  TinyModel model;
  TinyDrafter drafter;
};

const std::array kMethods{
    Method{"mtp", TinyModel::kHybridMoeFp8, {DraftMethod::kMtp, 3}},
    Method{"ngram", TinyModel::kHybridMoeFp8, {DraftMethod::kNgram, 5}},
    Method{"draft_model",
           TinyModel::kDenseBf16,
           {DraftMethod::kDraftModel, 2, config_of(TinyModel::kHybridMoeFp8)}},
    Method{"eagle3", TinyModel::kDenseBf16, {DraftMethod::kEagle3, 2, kEagle3}},
    Method{"dflash", TinyModel::kDenseBf16, {DraftMethod::kDFlash, 4, kDFlash}},
    Method{"dflash2", TinyModel::kHybridMoeFp8, {DraftMethod::kDFlash, 7, kDFlash2}},
    Method{"deepseek_dspark", TinyModel::kDeepSeek, {DraftMethod::kDSpark, 4}},
    Method{"deepseek_ngram", TinyModel::kDeepSeek, {DraftMethod::kNgram, 5}},
};

// Random drafters are right only by sharing the target's noise, so most of these sample hot.
std::vector<Request> cast() {
  std::vector requests{
      random_request(1, 70, {.temperature = 2, .seed = 1, .logprobs = 3}),
      random_request(4, 20, {.temperature = 0, .logprobs = 20, .prompt_logprobs = 2}),
      random_request(63, 30, {.top_k = 200, .top_p = 0.95F, .seed = 3, .logprobs = 0}),
      random_request(132, 70, {.temperature = 2, .seed = 4}),
      random_request(190, 2, {.temperature = 2, .seed = 5, .logprobs = 1}),
      random_request(120, 80, {.temperature = 2, .seed = 6, .logprobs = 1}),
      random_request(60, 40, {.temperature = 2, .seed = 7, .logprobs = 2}),
  };
  std::copy_n(requests[3].prompt.begin(), 132, requests[4].prompt.begin());
  // It stops within a run of drafts, once it may.
  for (int token = 0; token < kVocabulary; token += 12) requests[5].stop_token_ids.push_back(token);
  requests[5].constraints.min_tokens = 15;
  // It repeats itself, which prompt lookup needs, and each draft changes its penalties.
  requests[6].constraints.allowed_tokens = {3, 4, 5};
  requests[6].constraints.bad_words = {{3, 3, 3}};
  requests[6].sampling.frequency_penalty = 0.3F;
  return requests;
}

constexpr EngineOptions kAlways{.max_model_len = 270,
                                .max_num_seqs = 7,
                                .max_num_batched_tokens = 100,
                                .adaptive_drafts = false};

// Each request by itself, from a model that was loaded without a drafter.
const std::vector<Transcript>& plain(Target target, TinyModel model) {
  static std::map<std::pair<Target, TinyModel>, std::vector<Transcript>> known;
  std::vector<Transcript>& transcripts = known[{target, model}];
  if (transcripts.empty()) {
    Rig rig(target, model);
    Engine engine(rig.backend, *rig.model, {.max_num_seqs = 1, .enable_prefix_caching = false});
    for (const Request& request : cast()) transcripts.push_back(run_alone(engine, request));
  }
  return transcripts;
}

uint64_t accepted(const EngineStats& stats) {
  return std::reduce(stats.accepted_drafts.begin(), stats.accepted_drafts.end());
}

void expect_same(const std::vector<Transcript>& got, const std::vector<Transcript>& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_EQ(first_difference(got[i], expected[i]), "") << "request " << i;
  }
}

using Setting = std::tuple<Target, size_t>;

class Speculation : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    const auto [target, index] = GetParam();
    if (const auto reason = why_unavailable(target, kMethods[index].model)) GTEST_SKIP() << *reason;
    expected_ = plain(target, kMethods[index].model);
    rig_.emplace(target, kMethods[index].model, 1, kMethods[index].drafter);
  }

  std::vector<Transcript> expected_;
  std::optional<Rig> rig_;
};

TEST_P(Speculation, TogetherAndThenFromTheCache) {
  Engine engine(rig_->backend, *rig_->model, kAlways);
  expect_same(run_together(engine, cast()), expected_);
  const EngineStats first = engine.stats();
  EXPECT_GT(accepted(first), 0);
  EXPECT_LT(accepted(first), first.drafts);

  std::vector<Transcript> in_turn;
  for (const Request& request : cast()) in_turn.push_back(run_alone(engine, request));
  expect_same(in_turn, expected_);
  // Every whole page before a prompt's last token.
  EXPECT_EQ(engine.stats().cached_tokens - first.cached_tokens, 128 + 128 + 64);
}

TEST_P(Speculation, UnderPreemption) {
  EngineOptions options = kAlways;
  options.num_gpu_blocks_override = 2 * rig_->model->state_layout().state_blocks() + 6;
  Engine engine(rig_->backend, *rig_->model, options);
  std::vector<Request> requests = cast();
  requests.insert(requests.begin(), 2, random_request(60, 205, {.temperature = 2, .seed = 9}));
  const std::vector<Transcript> got = run_together(engine, requests);
  expect_same({got.begin() + 2, got.end()}, expected_);
  EXPECT_EQ(first_difference(got[0], got[1]), "");
  EXPECT_GT(engine.stats().preemptions, 0);
}

TEST_P(Speculation, WithCountsThatChange) {
  EngineOptions options = kAlways;
  options.adaptive_drafts = true;
  options.enforce_eager = true;
  Engine engine(rig_->backend, *rig_->model, options);
  expect_same(run_together(engine, cast()), expected_);
  EXPECT_GT(engine.stats().drafts, 0);
}

const auto kTargets = testing::Values(Target::kCpu, Target::kCpuAsGpu, Target::kCuda,
                                      Target::kCudaPortable, Target::kXpu);

INSTANTIATE_TEST_SUITE_P(, Speculation,
                         testing::Combine(kTargets, testing::Range<size_t>(0, kMethods.size())),
                         [](const testing::TestParamInfo<Setting>& info) {
                           return name_of(std::get<0>(info.param)) + "_" +
                                  kMethods[std::get<1>(info.param)].name;
                         });

// A model whose drafter knows the whole answer, but for every token at a multiple of `period`.
class Oracle : public Model, public Drafter {
 public:
  Oracle(const Model& inner, std::vector<int32_t> history, int period)
      : inner_(inner), history_(std::move(history)) {
    for (size_t i = 0; i < history_.size(); i += period)
      history_[i] = (history_[i] + 1) % kVocabulary;
  }

  const ModelInfo& info() const override { return inner_.info(); }
  const StateLayout& state_layout() const override { return inner_.state_layout(); }
  const Drafter* drafter() const override { return this; }
  void forward(Backend& backend, const Batch& batch, Tensor x) const override {
    inner_.forward(backend, batch, x);
  }
  void logits(Backend& backend, Tensor x, Tensor out) const override {
    inner_.logits(backend, x, out);
  }
  void hidden_states(Backend& backend, Tensor x, Tensor out) const override {
    inner_.hidden_states(backend, x, out);
  }

  void draft(const Pass& pass) const override {
    if (pass.backend.scratch().measuring()) return;
    Device& device = pass.backend.device();
    SeqInfo seq{};
    device.copy(&seq, pass.batch.seqs, sizeof(seq));
    device.synchronize();
    device.copy(&pass.batch.slots.token(seq.slot, seq.start + 1), &history_.at(seq.start + 1),
                seq.drafts * sizeof(int32_t));
  }

 private:
  const Model& inner_;
  std::vector<int32_t> history_;
};

using Subject = std::tuple<Target, TinyModel>;

class ScriptedDrafts : public testing::TestWithParam<Subject> {};

TEST_P(ScriptedDrafts, AreAcceptedUpToTheFirstWrongOne) {
  const auto [target, model] = GetParam();
  if (const auto reason = why_unavailable(target, model)) GTEST_SKIP() << *reason;
  Rig rig(target, model, 1, {DraftMethod::kNgram, kMaxDrafts});
  EngineOptions options = kAlways;
  options.enforce_eager = true;
  for (const size_t index : {0, 5, 6}) {
    const Request request = cast()[index];
    const Transcript& expected = plain(target, model)[index];
    std::vector<int32_t> history = request.prompt;
    history.insert(history.end(), expected.tokens.begin(), expected.tokens.end());
    history.resize(*kAlways.max_model_len);
    for (const int period : {1, 2, 5, 13, 1000}) {
      SCOPED_TRACE(testing::Message() << "request " << index << ", period " << period);
      const Oracle oracle(*rig.model, history, period);
      Engine engine(rig.backend, oracle, options);
      EXPECT_EQ(first_difference(run_alone(engine, request), expected), "");
      const auto by_place = engine.stats().accepted_drafts;
      if (index != 0) continue;
      const int longest = std::min(period - 1, kMaxDrafts);
      EXPECT_EQ(kMaxDrafts - std::ranges::count(by_place, 0), longest);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, ScriptedDrafts,
                         testing::Combine(kTargets, testing::Values(TinyModel::kHybridMoeFp8,
                                                                    TinyModel::kDeepSeek)),
                         [](const testing::TestParamInfo<Subject>& info) {
                           return name_of(std::get<Target>(info.param)) + "_" +
                                  name_of(std::get<TinyModel>(info.param));
                         });

}  // namespace
}  // namespace plait::test
