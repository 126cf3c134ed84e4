// How stored matrices are found, checked and read. Their values are held against transformers in
// tests/e2e.
#include <cmath>
#include <cstring>

#include "checkpoint/conversion.h"
#include "checkpoint/layouts/transpose.h"
#include "checkpoint/refusal.h"
#include "checkpoint/tensor_file.h"
#include "checkpoint/weight_source.h"
#include "support/paths.h"

namespace plait::test {
namespace {

using enum DType;

constexpr std::string_view kGptq = R"({"quant_method":"gptq","group_size":32})";
constexpr std::string_view kInt8 = R"({"quant_method":"compressed-tensors","config_groups":{"g":{
  "weights":{"strategy":"channel"},"input_activations":{"strategy":"tensor"}}}})";
constexpr std::string_view kNvfp4 = R"({"quant_method":"modelopt","quant_algo":"NVFP4"})";
constexpr char kFinite = 0x3c;  // As every byte of a float.

// One module "m" of 16 × 64.
class LayoutTest : public ::testing::Test {
 protected:
  WeightRows find(std::string_view declaration) {
    source_.reset();
    folder_.write("model.safetensors", file_.empty() ? tensor_file(tensors_) : file_);
    const Settings declared = Settings::read(folder_.write("config.json", declaration));
    source_ = open_stored_weights(folder_.path(), read_quantization(declared));
    WeightRows rows = source_->linear("m", 16, 64, Precision::kAny);
    source_->refuse_unused();
    return rows;
  }

  // With this one tensor changed, or gone if it is absent.
  auto refused(std::string_view declaration, const std::string& name,
               const std::optional<FilledTensor>& tensor, std::string_view cause) {
    const Tensors before = tensors_;
    tensors_.erase(name);
    if (tensor) tensors_[name] = *tensor;
    const auto load = [&] {
      const std::array parts{find(declaration)};
      read_parts(parts, parts[0].shape, pool_);
    };
    auto result = refuses(load, {name, cause});
    tensors_ = before;
    return result;
  }

  void store_gptq() {
    tensors_ = {{"m.qweight", {{8, 16}, kI32}},
                {"m.qzeros", {{2, 2}, kI32, 0x77}},
                {"m.scales", {{2, 16}, kF16}}};
  }

  TempDir folder_;
  Tensors tensors_;
  std::string file_;
  std::unique_ptr<WeightSource> source_;
  ThreadPool pool_{2};
};

TEST_F(LayoutTest, GptqIsChecked) {
  store_gptq();
  tensors_["m.bias"] = {{16}};
  EXPECT_EQ(describe_format(find(kGptq).shape), "INT4 in groups of 32, BF16 activations");
  EXPECT_TRUE(refused(kGptq, "m.bias", {{{16}, kF16, 1}}, "has no place"));
  EXPECT_TRUE(refused(kGptq, "m.qzeros", {}, "is missing"));
  EXPECT_TRUE(refused(kGptq, "m.qzeros", {{{2, 2}, kI32, '\x88'}}, "zero point of 9"));
  EXPECT_TRUE(refused(kGptq, "m.g_idx", {{{64}, kI32}}, "out of order"));
  EXPECT_TRUE(refused(kGptq, "m.scales", {{{4, 16}, kF16}}, "[2, 16]"));
  EXPECT_TRUE(refused(kGptq, "m.qweight", {{{16, 16}, kI32}}, "[8, 16]"));
  EXPECT_TRUE(refused(kGptq, "m.qweight", {{{64, 2}, kI32}}, "quant_method gptq"));
  EXPECT_TRUE(refused(kGptq, "m.pre_quant_scale", {{{64}}}, "has no place"));
  EXPECT_TRUE(refuses([&] { find(kNvfp4); }, {"m.qweight", "quant_method modelopt"}));
  EXPECT_TRUE(refuses([&] { find("{}"); }, {"m.qweight", "no quantization_config"}));
}

TEST_F(LayoutTest, ScalesBeatAWrongGroupSize) {
  store_gptq();
  EXPECT_EQ(find(R"({"quant_method":"gptq","group_size":128})").shape.group, 32);
}

TEST_F(LayoutTest, Int8IsChecked) {
  tensors_ = {{"m.weight", {{16, 64}, kI8}},
              {"m.weight_scale", {{16}, kF32}},
              {"m.weight_zero_point", {{16}, kI8}},
              {"m.input_scale", {{}, kF32, kFinite}},
              {"m.input_zero_point", {{1}, kI8, -5}}};
  const WeightRows rows = find(kInt8);
  EXPECT_EQ(rows.shape.input,
            (InputRule{InputRule::kStatic, std::bit_cast<float>(0x3c3c3c3c), -5}));
  EXPECT_FALSE(rows.copies);
  EXPECT_EQ(rows.read().data, rows.read().data);

  EXPECT_TRUE(refused(kInt8, "m.weight_zero_point", {{{16}, kI8, 1}}, "only symmetric"));
  EXPECT_TRUE(refused(kInt8, "m.weight_scale", {}, "is missing"));
  EXPECT_TRUE(refused(kInt8, "m.weight_scale", {{{1, 16}}}, "[1, 16]"));
  EXPECT_TRUE(refused(kInt8, "m.weight_scale", {{{16, 2}}}, "[16, 2]"));
  EXPECT_TRUE(refused(kInt8, "m.weight_scale", {{{16}, kF32, '\xff'}}, "nan"));
  EXPECT_TRUE(refused(kInt8, "m.input_scale", {}, "is missing"));
  EXPECT_TRUE(refused(kInt8, "m.input_scale", {{{1}}}, "holds 0"));
  EXPECT_TRUE(refused(kInt8, "m.input_scale", {{{64}, kF32, kFinite}}, "one value"));
  EXPECT_TRUE(refused(kInt8, "m.input_zero_point", {{{1}, kI32, 1}}, "no zero point"));
}

TEST_F(LayoutTest, PackedWeightsAreChecked) {
  tensors_ = {{"m.weight_packed", {{16, 32}, kU8}},
              {"m.weight_scale", {{16, 4}, kF8E4M3}},
              {"m.weight_global_scale", {{1}, kF32, kFinite}}};
  EXPECT_EQ(find(kNvfp4).shape.format, WeightFormat::kNVFP4);
  EXPECT_TRUE(refused(kNvfp4, "m.weight_global_scale", {}, "is missing"));
  EXPECT_TRUE(refused(kNvfp4, "m.weight_global_scale", {{{1}, kF32}}, "holds 0"));
  EXPECT_TRUE(refused(kNvfp4, "m.weight_scale", {{{16, 2}, kBF16}}, "is BF16"));

  tensors_ = {{"m.weight_packed", {{16, 8}, kI32}}, {"m.weight_scale", {{16, 2}}}};
  EXPECT_TRUE(refused(kInt8, "m.weight_shape", {{{2}, kI32}}, "does not hold [16, 64]"));
  EXPECT_TRUE(refused(kInt8, "m.weight_g_idx", {{{64}, kI32}}, "out of order"));
}

TEST_F(LayoutTest, NamesWhatItDoesNotKnow) {
  tensors_ = {{"m.absmax", {{16}}}};
  EXPECT_TRUE(refused(kGptq, "m.trellis", {{{16, 8}, kI32}}, "no layout that Plait knows"));
  file_ =
      with_header(R"({"m.weight":{"dtype":"F8_E4M3FNUZ","shape":[16,64],"data_offsets":[0,1024]}})",
                  std::string(1024, 0));
  EXPECT_TRUE(refuses([&] { find(R"({"quant_method":"fp8"})"); }, {"m.weight", "F8_E4M3FNUZ"}));
}

WeightRows with_rule(float scale, int32_t zero) {
  return {.shape = {.format = WeightFormat::kInt8Row,
                    .rows = 8,
                    .cols = 8,
                    .input = {InputRule::kStatic, scale, zero}}};
}

TEST(WeightRowsTest, StackedStaticRulesCoverEveryRange) {
  const auto merged = [](const WeightRows& a, const WeightRows& b) {
    return stacked_shape(std::array{a, b}).input;
  };
  EXPECT_EQ(merged(with_rule(1, 0), with_rule(3, 0)), with_rule(3, 0).shape.input);
  // From −255 to 0, and from 0 to 510.
  EXPECT_EQ(merged(with_rule(1, 127), with_rule(2, -128)), with_rule(3, -43).shape.input);
}

TEST(TransposeTest, TakesAnyRunOfAwqColumns) {
  constexpr int kHeight = 136;
  constexpr int kWidth = 21;
  const auto code = [](int k, int n) {
    return static_cast<uint32_t>((k * k + 7 * n + k * n) % 13);
  };
  std::vector<uint32_t> words(kHeight * 3);
  for (int k = 0; k < kHeight; ++k) {
    for (int n = 0; n < kWidth; ++n)
      words[k * 3 + n / 8] |= code(k, n) << (n % 2 * 16 + n % 8 / 2 * 4);
  }
  std::vector<uint32_t> out(15 * kHeight / 8);
  transpose_awq({reinterpret_cast<const uint8_t*>(words.data()), kHeight, kWidth, 6, 15},
                out.data());
  for (int i = 0; i < 15 * kHeight; ++i) {
    ASSERT_EQ(out[i / 8] >> (i % 8 * 4) & 15, code(i % kHeight, 6 + i / kHeight)) << i;
  }
}

TEST(ConversionTest, RoundsEachRowToItsOwnGridOnlyWhenRead) {
  std::array<float, 16> values{254, -254, 1, 3, 5, -3, 100.9F, 0};
  int reads = 0;
  const WeightRows stored{
      .name = "w", .shape = {.rows = 2, .cols = 8}, .reader = [&](int first, int count) {
        ++reads;
        return MatrixPart{.data = &values[8 * first], .dtype = kF32, .rows = count};
      }};
  const WeightRows converted = convert(stored, WeightFormat::kInt8Row);
  EXPECT_EQ(reads, 0);
  const MatrixPart part = converted.read();
  const std::array<int8_t, 16> expected{127, -127, 0, 2, 2, -2, 50, 0};
  EXPECT_EQ(std::memcmp(part.data, expected.data(), expected.size()), 0);
  EXPECT_EQ(part.row_scales[0], 2);
  EXPECT_TRUE(std::isnormal(part.row_scales[1]));

  values[9] = NAN;
  EXPECT_TRUE(refuses([&] { converted.read(); }, {"Tensor w holds nan"}));
}

}  // namespace
}  // namespace plait::test
