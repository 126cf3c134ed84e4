// What each writer's declaration is taken to mean, and which are refused.
#include "checkpoint/quantization.h"

#include "checkpoint/refusal.h"
#include "support/paths.h"

namespace plait::test {
namespace {

using enum WeightFormat;

class QuantizationTest : public ::testing::Test {
 protected:
  Quantization read(const std::string& method, const std::string& fields) {
    const std::string json = R"({"quant_method":")" + method + "\"," + fields + "}";
    return read_quantization(Settings::read(folder_.write("config.json", json)));
  }

  TempDir folder_;
};

std::string group(const std::string& weights, const std::string& inputs = "null") {
  return R"("config_groups":{"g":{"weights":{)" + weights + R"(},"input_activations":)" + inputs +
         "}}";
}

std::string quark(const std::string& weight) {
  return R"("global_quant_config":{"weight":{)" + weight + "}}";
}

TEST_F(QuantizationTest, Fp8ExemptsModulesByWholeNameParts) {
  const Quantization fp8 =
      read("fp8", R"("weight_block_size":[128,128],"modules_to_not_convert":["a.1.gate","a.2"])");
  EXPECT_EQ(fp8.scheme_of("a.1.gate").format, kBF16);
  EXPECT_EQ(fp8.scheme_of("a.1.gate_proj").format, kFP8Block);
  EXPECT_EQ(fp8.scheme_of("a.2.gate_proj").format, kBF16);
  EXPECT_EQ(fp8.scheme_of("a.20.gate_proj").format, kFP8Block);
}

TEST_F(QuantizationTest, CompressedTensorsPrefersNamesThenExpressions) {
  const Quantization mixed = read("compressed-tensors", R"("ignore":["a","re:b(?!\\.up)\\."],
    "config_groups":{
      "0":{"targets":["Linear"],"weights":{"type":"int","num_bits":8,"strategy":"channel"}},
      "1":{"targets":["re:.*down"],"weights":{"type":"int","num_bits":4,"group_size":64}},
      "2":{"targets":["c.down"],"weights":{"type":"float","num_bits":8,"strategy":"tensor"}}})");
  EXPECT_EQ(mixed.scheme_of("a").format, kBF16);
  EXPECT_EQ(mixed.scheme_of("a.up").format, kInt8Row);
  EXPECT_EQ(mixed.scheme_of("a.up").input, InputRule::kBF16);
  EXPECT_EQ(mixed.scheme_of("b.down").format, kBF16);
  EXPECT_EQ(mixed.scheme_of("b.up").format, kInt8Row);
  EXPECT_EQ(mixed.scheme_of("ab.down").group, 64);
  EXPECT_EQ(mixed.scheme_of("c.down").format, kFP8Row);
  EXPECT_EQ(mixed.scheme_of("b.down", kInt4).group, 64);
}

TEST_F(QuantizationTest, EachWriterHasItsOwnPatterns) {
  const Quantization modelopt = read("modelopt", R"("quant_algo":"FP8","ignore":["a.1.*","*.up"])");
  EXPECT_EQ(modelopt.scheme_of("a.1.down").format, kBF16);
  EXPECT_EQ(modelopt.scheme_of("a.10.up").format, kBF16);
  EXPECT_EQ(modelopt.scheme_of("a.10.down").input, InputRule::kStatic);

  const Quantization gptq = read("gptq", R"("dynamic":{"a.1":{"group_size":32},"-:a":{}})");
  EXPECT_EQ(gptq.scheme_of("a.1.up").group, 32);
  EXPECT_EQ(gptq.scheme_of("a.2.up").format, kBF16);
  EXPECT_EQ(gptq.scheme_of("b.a").group, 128);

  const Quantization awq = read("awq", R"("modules_to_not_convert":["attn"])");
  EXPECT_EQ(awq.scheme_of("a.self_attn.q").format, kBF16);
  EXPECT_TRUE(awq.scheme_of("a.up").zeros);

  const Quantization amd = read("quark", quark(R"("dtype":"int8","qscheme":"per_tensor")") + R"(,
    "layer_quant_config":{"*k_proj":{"weight":{"dtype":"fp8_e4m3","qscheme":"per_tensor"}}})");
  EXPECT_EQ(amd.scheme_of("a.k_proj").format, kFP8Row);
  EXPECT_EQ(amd.scheme_of("a.q_proj").format, kInt8Row);
}

TEST_F(QuantizationTest, NotesActivationsThatItWillNotFollow) {
  const auto notes = [&](const std::string& inputs) {
    const auto found = read("compressed-tensors", group(R"("strategy":"channel")", inputs)).notes;
    return found.empty() ? "" : *found.begin();
  };
  EXPECT_EQ(notes(R"({"dynamic":true,"strategy":"token"})"), "");
  EXPECT_NE(notes(R"({"dynamic":true,"strategy":"tensor"})").find("per token"), std::string::npos);
  EXPECT_NE(notes(R"({"dynamic":true,"num_bits":4})").find("BF16"), std::string::npos);
}

TEST_F(QuantizationTest, ACacheSchemeAloneQuantisesNoWeights) {
  EXPECT_FALSE(read("modelopt", R"("kv_cache_quant_algo":"FP8")").quantizes_weights());
  EXPECT_FALSE(
      read("compressed-tensors", R"("kv_cache_scheme":{"num_bits":8})").quantizes_weights());
}

TEST_F(QuantizationTest, RefusesSchemesByName) {
  const std::string ct = "compressed-tensors";
  const std::string cases[][3] = {
      {"bitsandbytes", R"("load_in_4bit":true)", R"(quant_method is "bitsandbytes". Plait reads)"},
      {"fp8", R"("weight_block_size":[32,32])", "weight_block_size is [32,32]"},
      {"fp8", R"("weight_block_size":[128,128],"activation_scheme":"static")", "activation_scheme"},
      {"fp8", R"("fmt":"e4m3fnuz")", "fnuz"},
      {"fp8", R"("expert_dtype":"fp4")", "expert_dtype"},
      {ct, R"("transform_config":{"u":{}})", "transform_config"},
      {ct, R"("sparsity_config":{"format":"dense"})", "sparsity_config"},
      {ct, R"("format":"marlin-24")", "marlin-24"},
      {ct, R"("ignore":["re:(("])", "does not compile"},
      {ct, group(R"("num_bits":3)"), "g.weights.num_bits is 3"},
      {ct, group(R"("strategy":"channel","symmetric":false)"), "symmetric is false"},
      {ct, group(R"("strategy":"group","group_size":128)"), R"(strategy is "group")"},
      {ct, group(R"("num_bits":4,"group_size":16)"), "group_size is 16"},
      {ct, group(R"("num_bits":4,"group_size":32,"actorder":"group")"), "activation order"},
      {ct, group(R"("type":"float","num_bits":4,"group_size":64)"), "group_size is 64"},
      {ct, group(R"("type":"float","strategy":"block","block_structure":[64,64])"), "[64,64]"},
      {"quark", R"("export":{"weight_format":"fake_quantized"})", "fake_quantized"},
      {"quark", R"("algo_config":[{"name":"smooth"},{"name":"rotation"}])", R"(is "rotation")"},
      {"quark", quark(R"("dtype":"fp8_e4m3fnuz","qscheme":"per_tensor")"), "fnuz"},
      {"quark", quark(R"("dtype":"uint4","qscheme":"per_group")"), "uint4"},
      {"quark", quark(R"("dtype":"int8","qscheme":"per_group")"), "per_group"},
      {"quark", quark(R"("dtype":"int8","qscheme":"per_channel","ch_axis":1)"), "ch_axis is 1"},
      {"quark", quark(R"("dtype":"int8","symmetric":false)"), "symmetric is false"},
      {"quark", quark(R"("dtype":"fp4","qscheme":"per_group","group_size":32)"), "scale_format"},
      {"quark", R"("global_quant_config":{"weight":[{},{}]})", "weight is [{},{}]"},
      {"quark", R"("global_quant_config":{"bias":{"dtype":"int8"}})", "biases"},
      {"modelopt", R"("quant_algo":"W4A8_AWQ")", "W4A8_AWQ"},
      {"modelopt", R"("quant_algo":"NVFP4","group_size":32)", "group_size is 32"},
      {"modelopt", R"("quant_algo":"MIXED_PRECISION")", "quantized_layers is missing"},
      {"modelopt", R"("quant_algo":"MIXED_PRECISION","quantized_layers":{"a":{"quant_algo":"X"}})",
       R"(quantized_layers.a.quant_algo is "X")"},
      {"gptq", R"("bits":3)", "bits is 3"},
      {"gptq", R"("dynamic":{"a":{"bits":8}})", "dynamic.a.bits is 8"},
      {"gptq", R"("desc_act":true)", "desc_act is true"},
      {"gptq", R"("checkpoint_format":"marlin")", "marlin"},
      {"gptq", R"("rotation":"hadamard")", "rotations"},
      {"awq", R"("version":"gemv")", "gemv"},
      {"auto-round", R"("data_type":"mx_fp")", "mx_fp"},
      {"auto-round", R"("packing_format":"auto_round:llm_compressor")", "packing_format"},
  };
  for (const auto& test : cases) {
    EXPECT_TRUE(refuses([&] { read(test[0], test[1]); }, {"config.json", test[2]})) << test[1];
  }
}

}  // namespace
}  // namespace plait::test
