#include "models/load.h"

#include "backends/reference/backend.h"
#include "base/file.h"
#include "checkpoint/refusal.h"
#include "checkpoint/tensor_file.h"
#include "support/paths.h"

namespace plait::test {
namespace {

constexpr std::string_view kConfig = R"({
  "architectures": ["LlamaForCausalLM"], "hidden_size": 16, "intermediate_size": 24,
  "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 10,
  "max_position_embeddings": 64})";
constexpr std::string_view kFp8 =
    R"({"quantization_config":{"quant_method":"fp8","weight_block_size":[128,128]}})";

class LoadTest : public ::testing::Test {
 protected:
  ModelLoader open(std::string_view overrides = {}) {
    folder_.write("config.json", kConfig);
    folder_.write("model.safetensors", tensor_file(tensors_));
    return ModelLoader({.folder = folder_.path(),
                        .config_overrides = std::string(overrides),
                        .formats = formats_});
  }

  auto refused(std::initializer_list<std::string_view> phrases, std::string_view overrides = {}) {
    return refuses([&] { open(overrides); }, phrases);
  }

  TempDir folder_;
  FormatOptions formats_;
  Tensors tensors_{{"model.embed_tokens.weight", {{10, 16}}},
                   {"model.layers.0.input_layernorm.weight", {{16}}},
                   {"model.layers.0.self_attn.q_proj.weight", {{16, 16}}},
                   {"model.layers.0.self_attn.k_proj.weight", {{8, 16}}},
                   {"model.layers.0.self_attn.v_proj.weight", {{8, 16}}},
                   {"model.layers.0.self_attn.o_proj.weight", {{16, 16}}},
                   {"model.layers.0.post_attention_layernorm.weight", {{16}}},
                   {"model.layers.0.mlp.gate_proj.weight", {{24, 16}}},
                   {"model.layers.0.mlp.up_proj.weight", {{24, 16}}},
                   {"model.layers.0.mlp.down_proj.weight", {{16, 24}}},
                   {"model.norm.weight", {{16}}},
                   {"lm_head.weight", {{10, 16}}}};
};

TEST_F(LoadTest, KnowsTheSizeBeforeLoading) {
  const ModelLoader loader = open();
  // 2240 matrix elements, three norms and four frequencies. A token reads one row of the table.
  EXPECT_EQ(loader.info().weight_bytes, 2240U * 2 + (3 * 16 + 4) * 4);
  EXPECT_EQ(loader.info().weight_bytes_per_token, loader.info().weight_bytes - 9 * 16 * 2);

  const auto backend = reference::make_backend();
  std::vector<uint64_t> reports;
  const auto model =
      loader.load(*backend, [&](uint64_t done, uint64_t) { reports.push_back(done); });
  EXPECT_EQ(model->info().weight_bytes, loader.info().weight_bytes);
  EXPECT_EQ(model->state_layout().block_bytes(), loader.state_layout().block_bytes());
  EXPECT_EQ(reports.back(), loader.info().weight_bytes);
}

TEST_F(LoadTest, RefusesAModelThatDoesNotFit) {
  folder_.write("config.json", kConfig);
  const ModelLoader loader({.folder = folder_.path(),
                            .format = LoadFormat::kDummy,
                            .config_overrides = R"({"intermediate_size":4194304,"head_dim":64,
                                                    "hidden_size":4194304})"});
  const auto backend = reference::make_backend();
  EXPECT_TRUE(refuses([&] { loader.load(*backend); }, {"does not fit", "Choose a smaller"}));
}

TEST_F(LoadTest, RefusesAFolderWithoutAConfig) {
  EXPECT_TRUE(refuses([&] { ModelLoader({.folder = folder_.path()}); }, {"no ", "config.json"}));
}

TEST_F(LoadTest, NamesAnyMissingOrMisshapenTensor) {
  for (const auto& [name, tensor] : Tensors(tensors_)) {
    tensors_.erase(name);
    EXPECT_TRUE(refused({name, "is missing", "download"}));
    tensors_[name] = {{3, 8}};
    EXPECT_TRUE(refused({name, "model.safetensors", "[3, 8]", format_dims(tensor.dims)}));
    tensors_[name] = {tensor.dims, DType::kI32};
    EXPECT_TRUE(refused({name, "is I32"}));
    tensors_[name] = tensor;
  }
}

TEST_F(LoadTest, SkipsOnlyWhatItCanExplain) {
  tensors_["mtp.fc.weight"] = {{4, 4}};
  tensors_["model.visual.pos_embed.weight"] = {{4, 4}};
  tensors_["model.layers.0.self_attn.rotary_emb.inv_freq"] = {{4}};
  EXPECT_NO_THROW(open());
  tensors_["model.layers.0.self_attn.q_proj.bias"] = {{16}};
  tensors_["model.layers.1.input_layernorm.weight"] = {{16}};
  EXPECT_TRUE(refused({"q_proj.bias", "has no place", "1 others"}));
}

TEST_F(LoadTest, RefusesANormThatIsNotFinite) {
  tensors_["model.norm.weight"].fill = '\xff';
  EXPECT_TRUE(refused({"model.norm.weight", "nan"}));
}

TEST_F(LoadTest, ATiedHeadMayBeStoredOnlyAsACopy) {
  constexpr std::string_view kTied = R"({"tie_word_embeddings":true})";
  const uint64_t untied_bytes = open().info().weight_bytes;
  EXPECT_EQ(open(kTied).info().weight_bytes, untied_bytes - 10 * 16 * 2);
  tensors_["lm_head.weight"].fill = 1;
  EXPECT_TRUE(refused({"lm_head.weight", "differs", "tie_word_embeddings"}, kTied));
  tensors_.erase("lm_head.weight");
  EXPECT_NO_THROW(open(kTied));
}

TEST_F(LoadTest, Fp8NeedsItsDeclarationAndItsScales) {
  const std::string weight = "model.layers.0.self_attn.k_proj.weight";
  tensors_[weight].dtype = DType::kF8E4M3;
  EXPECT_TRUE(refused({weight, "no quantization_config"}));
  EXPECT_TRUE(refused({weight + "_scale_inv [1, 1] is missing"}, kFp8));
  tensors_[weight + "_scale"] = {{2, 1}};
  EXPECT_TRUE(refused({"[2, 1]", "128x128 block"}, kFp8));
  tensors_[weight + "_scale"] = {{8, 1}};
  EXPECT_TRUE(open(kFp8).info().summary.ends_with("160 B of FP8 per channel"));
  tensors_[weight + "_scale"] = {{1, 1}};
  EXPECT_TRUE(open(kFp8).info().summary.ends_with("132 B of FP8 128x128"));

  tensors_["model.layers.0.mlp.up_proj.weight"].dtype = DType::kF8E4M3;
  tensors_["model.layers.0.mlp.up_proj.weight_scale_inv"] = {{1, 1}};
  EXPECT_TRUE(refused({"gate_proj.weight is BF16", "up_proj.weight is FP8"}, kFp8));
}

TEST_F(LoadTest, FourBitsNeedWholeGroups) {
  tensors_["lm_head.weight"] = {{10, 8}, DType::kU8};
  tensors_["lm_head.weight_scale"] = {{10, 1}, DType::kF8E4M3};
  tensors_["lm_head.weight_scale_2"] = {{1}};
  EXPECT_TRUE(refused({"lm_head.weight has 16 inputs", "multiple of 32"},
                      R"({"quantization_config":{"quant_algo":"NVFP4"}})"));
}

TEST_F(LoadTest, QuantizationFlagsMustFitTheCheckpoint) {
  formats_ = {.quantization = "int8"};
  // The 1920 elements and 112 rows of the layer, but not the embedding or the head.
  EXPECT_TRUE(open().info().summary.ends_with("640 B of BF16 and 2.31 KiB of INT8 per channel"))
      << open().info().summary;
  EXPECT_TRUE(refused({"--quantization int8", "FP8 128x128", "--requantize"}, kFp8));
  formats_ = {.quantization = "awq_marlin"};
  EXPECT_TRUE(refused({"--quantization awq_marlin", "not quantised"}));
  EXPECT_TRUE(refused({"quantised by fp8"}, kFp8));
  formats_ = {.quantization = "modelopt_fp4"};
  EXPECT_TRUE(refused({"by modelopt (FP8"}, R"({"quantization_config":{"quant_algo":"FP8"}})"));
  formats_ = {.quantization = "gguf"};
  EXPECT_TRUE(refused({"takes one of fp8, int8, gptq", "gguf"}));
  formats_ = {.requantize = true};
  EXPECT_TRUE(refused({"--requantize needs a format"}, kFp8));
}

class PublishedConfigTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(configs_)) GTEST_SKIP() << configs_ << " is absent";
  }

  ModelLoader open(const std::string& name) {
    folder_.write("config.json", read_file(configs_ / (name + ".json")));
    return ModelLoader({.folder = folder_.path(), .format = LoadFormat::kDummy});
  }

  std::filesystem::path configs_ = shared_dir() / "models/configs";
  TempDir folder_;
};

// The names count the vision tower and the draft head too.
TEST_F(PublishedConfigTest, HaveTheSizesInTheirNames) {
  const std::pair<const char*, const char*> sizes[] = {{"llama-3.2-1b-instruct", " 1.2B"},
                                                       {"qwen3-0.6b", " 596.0M"},
                                                       {"qwen3-8b", " 8.2B"},
                                                       {"qwen3-30b-a3b-fp8", " 30.5B"},
                                                       {"qwen3-next-80b-a3b", " 79.7B"},
                                                       {"qwen3.5-0.8b", " 752.4M"},
                                                       {"qwen3.5-4b", " 4.2B"},
                                                       {"qwen3.5-9b", " 9.0B"},
                                                       {"qwen3.5-122b-a10b-fp8", " 122.1B"},
                                                       {"qwen3.6-27b-fp8", " 26.9B"},
                                                       {"qwen3.6-35b-a3b", " 34.7B"},
                                                       {"qwen3.8-27b", " 26.9B"}};
  for (const auto& [name, size] : sizes) {
    const std::string summary = open(name).info().summary;
    EXPECT_NE(summary.find(size), std::string::npos) << name << ": " << summary;
  }
}

TEST_F(PublishedConfigTest, DummyWeightsHaveTheirFormats) {
  const auto formats = [&](const std::string& name) {
    const ModelLoader loader = open(name);
    std::string text;
    for (const MatrixShape& shape : loader.info().formats) text += describe_format(shape) + "; ";
    return text;
  };
  EXPECT_EQ(formats("qwen3.5-35b-a3b-gptq-int4"),
            "BF16; INT4 in groups of 128, BF16 activations; ");
  for (const char* name : {"qwen3.6-27b-nvfp4", "qwen3.6-35b-a3b-nvfp4"}) {
    EXPECT_EQ(
        formats(name),
        "BF16; NVFP4, BF16 activations; FP8 per channel, FP8 activations with a static scale; ");
  }
}

TEST_F(PublishedConfigTest, TwoRanksHoldHalfTheWeightsAndTwiceTheTokens) {
  const auto open_as = [&](const Layout& layout) {
    return ModelLoader({.folder = folder_.path(), .format = LoadFormat::kDummy, .layout = layout});
  };
  // The fewest ranks among which each can split positions.
  for (const auto& [name, ranks] :
       {std::pair{"deepseek-v4.1-flash", 2}, {"qwen3.6-35b-a3b-fp8", 4}}) {
    const auto whole = static_cast<double>(open(name).info().weight_bytes);
    const double share = static_cast<double>(open_as({.tensor = 2}).info().weight_bytes) / whole;
    const auto page_bytes = [&](int context) {
      return static_cast<double>(
          open_as({.tensor = ranks, .context = context}).state_layout().block_bytes());
    };
    const double gain = page_bytes(1) / page_bytes(2);
    std::cout << name << ": " << share << " of the weights, " << gain << " times the tokens\n";
    EXPECT_LE(share, 0.55);
    EXPECT_GE(gain, 1.9);
  }
}

TEST_F(PublishedConfigTest, OtherArchitecturesAreRefused) {
  EXPECT_TRUE(refuses([&] { open("qwen3-8b-eagle3"); }, {"architectures"}));
}

}  // namespace
}  // namespace plait::test
