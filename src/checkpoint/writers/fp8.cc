// "fp8": Qwen's own releases, transformers and AutoFP8; and DeepSeek's.
#include <utility>

#include "base/format.h"
#include "checkpoint/writers/writers.h"

namespace plait {

void read_fp8(const Settings& declared, Quantization& quantization) {
  const bool blocks = declared.has("weight_block_size");
  declared.expect("weight_block_size", {"[128, 128]"});
  declared.expect("activation_scheme", {R"("dynamic")", R"("static")"});
  if (blocks) {
    declared.expect("activation_scheme", {R"("dynamic")"});
    declared.expect("weight_per_tensor", {"false"});
    declared.expect("act_per_tensor", {"false"});
  }
  declared.expect("fmt", {R"("e4m3")", R"("e5m2")"});
  declared.expect("scale_fmt", {R"("float")"});
  declared.expect("dequantize", {"false"});
  declared.ignore({"weight_per_tensor", "act_per_tensor", "kv_cache_scheme"});

  quantization.exempt(declared, "modules_to_not_convert", Match::kPrefix);
  quantization.exempt(declared, "ignored_layers", Match::kPrefix);
  quantization.add_rule(declared, "quant_method", Match::kExact, "lm_head", {});
  const bool fixed = declared.text("activation_scheme", "dynamic") == "static";
  quantization.set_usual({.format = blocks ? WeightFormat::kFP8Block : WeightFormat::kFP8Row,
                          .input = fixed ? InputRule::kStatic : InputRule::kDynamic,
                          .e5m2 = declared.text("fmt", "e4m3") == "e5m2"});
  declared.refuse_unread_keys();
}

Quantization read_microscaled(const Settings& root) {
  const Settings declared = root.child("quantization_config");
  for (const auto& [key, value] : {std::pair{"quant_method", R"("fp8")"},
                                   {"weight_block_size", "[32, 32]"},
                                   {"scale_fmt", R"("ue8m0")"}}) {
    if (declared.is(key, {value})) continue;
    declared.refuse(key, str("Plait runs this model only in its published formats, where that is "
                             "{}. Use such a release.",
                             value));
  }
  declared.expect("activation_scheme", {R"("dynamic")"});
  declared.expect("fmt", {R"("e4m3")"});
  declared.expect("expert_dtype", {R"("fp4")", R"("fp8")"});

  Quantization quantization;
  quantization.method = "fp8";
  if (declared.text("expert_dtype", "fp8") == "fp4") {
    quantization.add_rule(declared, "expert_dtype", Match::kRegex, R"(.*\.experts\..*)",
                          {.format = WeightFormat::kMXFP4});
  }
  quantization.set_usual({.format = WeightFormat::kFP8Tile});
  declared.refuse_unread_keys();
  return quantization;
}

}  // namespace plait
