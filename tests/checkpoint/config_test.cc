#include "checkpoint/generation_config.h"
#include "checkpoint/model_config.h"
#include "checkpoint/refusal.h"
#include "support/paths.h"

namespace plait::test {
namespace {

constexpr std::string_view kLlama = R"({
  "architectures": ["LlamaForCausalLM"], "hidden_size": 32, "intermediate_size": 64,
  "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50, "rope_scaling": null,
  "max_position_embeddings": 1024, "eos_token_id": 2})";

constexpr std::string_view kHybrid = R"({
  "architectures": ["Qwen3_5MoeForConditionalGeneration"], "tie_word_embeddings": true,
  "text_config": {
    "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 50,
    "max_position_embeddings": 1024, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    "linear_key_head_dim": 16, "linear_value_head_dim": 8, "num_experts": 4,
    "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24,
    "eos_token_id": 7, "rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}}})";

class ConfigTest : public ::testing::Test {
 protected:
  ModelConfig read(std::string_view json, std::string_view overrides = {}) {
    return read_model_config(folder_.write("config.json", json), overrides);
  }

  auto refused(std::string_view json, std::string_view overrides,
               std::initializer_list<std::string_view> phrases) {
    return refuses([&] { read(json, overrides); }, phrases);
  }

  TempDir folder_;
};

TEST_F(ConfigTest, FillsInWhatAFamilyLeavesUnsaid) {
  const ModelConfig llama = read(kLlama);
  EXPECT_EQ(llama.attention.head_dim, 8);
  EXPECT_EQ(llama.attention.kv_heads, 4);
  EXPECT_EQ(llama.rope.frequencies, (std::vector{1.0F, 0.1F, 0.01F, 0.001F}));
  EXPECT_FALSE(llama.tied_head);

  const ModelConfig hybrid = read(kHybrid);
  EXPECT_EQ(hybrid.attention.head_dim, 256);
  EXPECT_EQ(hybrid.rope.frequencies.size(), 32U);
  EXPECT_TRUE(hybrid.tied_head && hybrid.routing.renormalize && hybrid.routing.shared);
  EXPECT_TRUE(hybrid.layers[2].gated_delta);
  EXPECT_FALSE(hybrid.layers[3].gated_delta);
  EXPECT_TRUE(hybrid.foreign_keys.empty());
}

TEST_F(ConfigTest, YarnByOverrideKeepsThetaAndExtendsTheContext) {
  const RopeConfig plain = read(kHybrid).rope;
  for (const std::string place : {"rope_parameters", "rope_scaling"}) {
    const RopeConfig yarn =
        read(kHybrid, R"({"text_config":{")" + place + R"(":{"rope_type":"yarn","factor":4}}})")
            .rope;
    EXPECT_EQ(yarn.max_positions, 4096);
    EXPECT_FLOAT_EQ(yarn.magnitude, 1.1386294F);
    EXPECT_EQ(yarn.frequencies[1], plain.frequencies[1]);
    EXPECT_EQ(yarn.frequencies.back(), plain.frequencies.back() / 4);
  }
}

TEST_F(ConfigTest, RefusesWhatItCannotCompute) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"({"architectures":["GPT2LMHeadModel"]})", "Qwen3NextForCausalLM"},
      {R"({"architectures":null})", "architectures is missing"},
      {R"({"hidden_act":"gelu"})", R"(hidden_act is "gelu". Plait supports only "silu")"},
      {R"({"mlp_bias":true})", "mlp_bias is true"},
      {R"({"use_sliding_window":true})", "use_sliding_window is true"},
      {R"({"layer_types":["full_attention","sliding_attention"]})", "Layer 1 is sliding_attention"},
      {R"({"layer_types":["full_attention"]})", "num_hidden_layers is 2"},
      {R"({"dual_chunk_attention_config":{"chunk_size":8}})", "dual_chunk_attention_config"},
      {R"({"partial_rotary_factor":0.5})", "partial_rotary_factor is 0.5"},
      {R"({"rope_scaling":{"type":"dynamic"}})", R"(rope_scaling.type is "dynamic")"},
      {R"({"rope_scaling":{"rope_type":"llama3"}})", "rope_scaling.factor is missing"},
      {R"({"rope_scaling":{"factor":2}})", "rope_scaling.factor is 2. Plait does not know"},
      {R"({"vocab_size":null})", "vocab_size is missing"},
      {R"({"hidden_size":"32"})", "a whole number"},
      {R"({"hidden_size":1e300})", "a whole number"},
      {R"({"num_hidden_layers":0})", "from 1 to"},
      {R"({"intermediate_size":60})", "multiples of 8"},
      {R"({"num_key_value_heads":3})", "a divisor of the 4 heads"},
      {R"({"quantization_config":{"quant_method":"hqq"}})", "quantization_config.quant_method"},
  };
  for (const auto& [overrides, cause] : cases) {
    EXPECT_TRUE(refused(kLlama, overrides, {"config.json", cause}));
  }
  EXPECT_TRUE(refused(kHybrid, R"({"text_config":{"linear_conv_kernel_dim":3}})",
                      {"text_config.linear_conv_kernel_dim is 3"}));
  EXPECT_TRUE(refused(kHybrid, R"({"text_config":{"num_experts_per_tok":5}})", {"from 1 to 4"}));
  EXPECT_TRUE(refused("[]", "", {"not a JSON object"}));
  EXPECT_TRUE(refused(kLlama.substr(0, 40), "", {"config.json is not valid JSON"}));
}

TEST_F(ConfigTest, RefusesAnOverrideThatWouldDoNothing) {
  EXPECT_TRUE(refused(kLlama, R"({"rope_teta":5})", {"rope_teta", "spelling"}));
  EXPECT_TRUE(refused(kHybrid, R"({"rope_scaling":{"factor":4}})", {"inside text_config"}));
  EXPECT_TRUE(refused(kLlama, "{", {"--hf-overrides is not valid JSON"}));
  EXPECT_TRUE(refused(kLlama, "4", {"--hf-overrides is not an object"}));
}

TEST_F(ConfigTest, ReportsKeysThatAreNotTheArchitectures) {
  const std::string json = R"({"tuned_by": "someone", )" + std::string(kLlama.substr(1));
  EXPECT_EQ(read(json).foreign_keys, std::vector<std::string>{"tuned_by"});
}

TEST_F(ConfigTest, GathersStopTokensAndSamplingDefaults) {
  folder_.write("config.json", kHybrid);
  EXPECT_EQ(read_generation_config(folder_.path()).eos_token_ids, std::vector{7});
  EXPECT_EQ(read_generation_config(folder_.path()).temperature, std::nullopt);

  folder_.write("generation_config.json", R"({"eos_token_id":[9,7],"top_k":20,"top_p":0.95})");
  const GenerationConfig config = read_generation_config(folder_.path());
  EXPECT_EQ(config.eos_token_ids, (std::vector{9, 7}));
  EXPECT_EQ(config.top_k, 20);
  EXPECT_EQ(config.top_p, 0.95F);

  folder_.write("generation_config.json", R"({"top_p":2})");
  EXPECT_TRUE(refuses([&] { read_generation_config(folder_.path()); },
                      {"generation_config.json: top_p is 2"}));
}

}  // namespace
}  // namespace plait::test
