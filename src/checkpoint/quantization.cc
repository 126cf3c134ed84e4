#include "checkpoint/quantization.h"

namespace plait {
namespace {

constexpr std::string_view kSupported =
    "Plait reads unquantised weights, and FP8 with 128x128 block scales and dynamic activations. "
    "Use the model's BF16 or block FP8 release.";

void require(const Settings& settings, std::string_view key, std::string_view value) {
  if (!settings.has(key)) settings.refuse(key, kSupported);
  settings.expect(key, {value});
}

void add_exempt(const Settings& declared, std::string_view key, Quantization& quantization) {
  for (const std::string& name : declared.texts(key)) {
    quantization.has_patterns |= name.starts_with("re:");
    quantization.exempt.insert(name);
  }
}

void read_fp8(const Settings& declared, Quantization& quantization) {
  require(declared, "weight_block_size", "[128, 128]");
  declared.expect("activation_scheme", {R"("dynamic")"});
  declared.expect("fmt", {R"("e4m3")"});
  declared.expect("scale_fmt", {R"("float")"});
  for (const char* key : {"weight_per_tensor", "act_per_tensor", "dequantize"}) {
    declared.expect(key, {"false"});
  }
  add_exempt(declared, "modules_to_not_convert", quantization);
  add_exempt(declared, "ignored_layers", quantization);
  declared.refuse_unread_keys();
}

void read_compressed_tensors(const Settings& declared, Quantization& quantization) {
  declared.expect("transform_config", {"{}"});
  declared.expect("sparsity_config", {"{}"});
  const Settings groups = declared.child("config_groups");
  for (const std::string& name : groups.keys()) {
    const Settings group = groups.child(name);
    const Settings weights = group.child("weights");
    const Settings inputs = group.child("input_activations");
    for (const Settings& side : {weights, inputs}) {
      require(side, "type", R"("float")");
      require(side, "num_bits", "8");
    }
    require(weights, "strategy", R"("block")");
    require(weights, "block_structure", "[128, 128]");
    require(inputs, "dynamic", "true");
    require(inputs, "group_size", "128");
    for (const std::string& target : group.texts("targets")) {
      quantization.has_patterns |= target != "Linear";
    }
  }
  add_exempt(declared, "ignore", quantization);
}

}  // namespace

WeightFormat Quantization::format_of(std::string_view module) const {
  while (!exempt.contains(module)) {
    const size_t dot = module.rfind('.');
    if (dot == std::string_view::npos) return format;
    module = module.substr(0, dot);
  }
  return WeightFormat::kBF16;
}

Quantization read_quantization(const Settings& declared) {
  if (declared.keys().empty()) return {};
  Quantization quantization{.format = WeightFormat::kFP8Block};
  const std::string method = declared.has("quant_method") ? declared.text("quant_method") : "";
  if (method == "fp8") {
    read_fp8(declared, quantization);
  } else if (method == "compressed-tensors") {
    read_compressed_tensors(declared, quantization);
  } else {
    declared.refuse("quant_method", kSupported);
  }
  return quantization;
}

}  // namespace plait
