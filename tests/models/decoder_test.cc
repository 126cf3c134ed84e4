// What a hybrid model with dummy FP8 weights asks of its back end, and what it computes.
#include <gtest/gtest.h>

#include <algorithm>
#include <latch>
#include <set>

#include "backends/cpu/backend.h"
#include "engine/engine.h"
#include "models/load.h"
#include "support/paths.h"
#include "trace/activation_check.h"

namespace plait::test {
namespace {

// The depth and routing of Qwen3.6-35B-A3B, at an eighth of its width.
constexpr std::string_view kConfig = R"({
  "architectures": ["Qwen3_5MoeForCausalLM"], "hidden_size": 256, "num_hidden_layers": 40,
  "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "vocab_size": 8192,
  "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 64,
  "linear_value_head_dim": 64, "num_experts": 256, "num_experts_per_tok": 8,
  "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,
  "max_position_embeddings": 1024,
  "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})";

constexpr int kStreams = 32;

class DecoderTest : public ::testing::Test {
 protected:
  std::unique_ptr<Model> load(std::string overrides = {}, uint64_t seed = 0) {
    folder_.write("config.json", kConfig);
    return load_model({folder_.path(), LoadFormat::kDummy, seed, std::move(overrides)}, *backend_);
  }

  // The tokens drawn after random prompts, in order of arrival.
  static std::vector<int32_t> generate(Backend& backend, const Model& model, int streams,
                                       int prompt_tokens) {
    std::vector<int32_t> drawn;
    std::latch finished(streams);
    std::vector<Request> requests(streams);
    uint64_t index = 0;
    for (Request& request : requests) {
      request.prompt.resize(prompt_tokens);
      for (int32_t& token : request.prompt)
        token = keyed_bits(1, index++) % model.info().vocabulary;
      request.sampling = {.top_k = 20, .top_p = 0.95F, .seed = index};
      request.max_tokens = 4;
      request.on_output = [&](const Output& output) {
        drawn.push_back(output.token.value_or(-1));
        if (output.finish) finished.count_down();
      };
    }
    Engine engine(backend, model,
                  {.max_num_seqs = streams, .max_num_batched_tokens = streams * prompt_tokens});
    engine.submit_all(std::move(requests));
    finished.wait();
    return drawn;
  }

  TempDir folder_;
  std::unique_ptr<Backend> backend_ = cpu::make_backend();
};

class OpRecorder : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  void embed(const EmbedArgs&) override { ops.emplace_back("embed"); }
  void attention(const AttentionArgs&) override { ops.emplace_back("attention"); }
  void gated_delta(const GatedDeltaArgs&) override { ops.emplace_back("gated_delta"); }
  void moe(const MoeArgs& args) override { ops.push_back("moe" + describe(*args.router)); }
  void linear(const LinearArgs& args) override {
    ops.push_back((args.accumulate ? "add" : "linear") + describe(*args.projection.weight));
  }
  void norm_linear(const NormLinearArgs& args) override {
    ops.emplace_back("norm_linear");
    for (const Projection& projection : args.projections)
      ops.back() += describe(*projection.weight);
  }

  std::vector<std::string> ops;

 private:
  static std::string describe(const Matrix& matrix) {
    const WeightFormat format = matrix.shape.format;
    return (format == WeightFormat::kBF16      ? " bf16:"
            : format == WeightFormat::kInt8Row ? " int8:"
                                               : " fp8:") +
           std::to_string(matrix.shape.rows);
  }
};

TEST_F(DecoderTest, ALayerIsFourOpsOverMergedMatrices) {
  const auto model = load(R"({"num_hidden_layers":2,"full_attention_interval":2})");
  OpRecorder recorder(*backend_);
  recorder.scratch().start_measuring();
  auto scope = recorder.scratch().scope();
  const Tensor x = scope.take(1, 256);
  model->forward(recorder, {}, x);
  model->logits(recorder, x, scope.take(1, 8192, DType::kF32));
  const std::vector<std::string> expected{
      "embed",        "norm_linear fp8:384 bf16:4", "gated_delta", "add fp8:256",
      "moe bf16:257", "norm_linear fp8:768",        "attention",   "add fp8:256",
      "moe bf16:257", "norm_linear bf16:8192"};
  EXPECT_EQ(recorder.ops, expected);
}

TEST_F(DecoderTest, GatedDeltaNetsFourInputsInInt8AreOneMatrix) {
  const auto model = load(R"({"num_hidden_layers":1,"quantization_config":{"quant_method":"quark",
    "global_quant_config":{"weight":{"dtype":"int8","qscheme":"per_channel"},
      "input_tensors":{"dtype":"int8","qscheme":"per_channel","is_dynamic":true}}}})");
  OpRecorder recorder(*backend_);
  recorder.scratch().start_measuring();
  auto scope = recorder.scratch().scope();
  model->forward(recorder, {}, scope.take(1, 256));
  const std::vector<std::string> expected{"embed", "norm_linear int8:388", "gated_delta",
                                          "add int8:256", "moe bf16:257"};
  EXPECT_EQ(recorder.ops, expected);
}

class ExpertCounter : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  void moe(const MoeArgs& args) override {
    inner_.moe(args);
    if (scratch().measuring() || args.x.rows != kStreams) return;
    std::set<int32_t> ids;
    for (int r = 0; r < kStreams; ++r) {
      ids.insert(args.ids.row<int32_t>(r), args.ids.row<int32_t>(r) + args.ids.cols);
    }
    distinct.push_back(static_cast<int>(ids.size()));
  }

  std::vector<int> distinct;
};

TEST_F(DecoderTest, DummyWeightsKeepActivationsAliveAndRoutingUniform) {
  const auto model = load();
  ActivationCheck check(*backend_, [](const StepShape&) { return true; });
  ExpertCounter counter(check);
  generate(counter, *model, kStreams, 32);
  EXPECT_GT(check.report().outputs, 0);
  EXPECT_EQ(check.report().fault, "");

  ASSERT_EQ(counter.distinct.size(), 3U * 40);
  double mean = 0;
  for (const int count : counter.distinct) mean += count / (3.0 * 40);
  EXPECT_NEAR(mean, 163.3, 4);  // 256 · (1 − (1 − 8/256)³²)
  EXPECT_GT(std::ranges::min(counter.distinct), 140);
}

TEST_F(DecoderTest, DummyWeightsFollowTheSeedAndDoNotEchoThroughATiedHead) {
  const auto draw = [&](uint64_t seed) {
    const auto model = load(R"({"num_hidden_layers":4,"tie_word_embeddings":true})", seed);
    return generate(*backend_, *model, 1, 64);
  };
  const std::vector<int32_t> tokens = draw(1);
  EXPECT_EQ(tokens, draw(1));
  EXPECT_NE(tokens, draw(2));
  EXPECT_GT(std::set(tokens.begin(), tokens.end()).size(), 2U);
}

}  // namespace
}  // namespace plait::test
