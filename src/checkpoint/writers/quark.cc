// "quark", from AMD.
#include "checkpoint/writers/writers.h"

namespace plait {
namespace {

WeightFormat read_weights(const Settings& weight) {
  const std::string dtype = weight.text("dtype");
  const std::string layout = weight.text("qscheme", "");
  if (dtype == "bfloat16" || dtype == "float16") return WeightFormat::kBF16;
  if (dtype == "fp4") {
    if (layout != "per_group") weight.refuse("qscheme", kFormats);
    if (!weight.is("group_size", {"32"})) weight.refuse("group_size", kFormats);
    if (!weight.is("scale_format", {R"("e8m0")"})) weight.refuse("scale_format", kFormats);
    weight.expect("ch_axis", {"-1", "1"});
    return WeightFormat::kMXFP4;
  }
  const bool integers = dtype == "int8";
  if (!integers && dtype != "fp8_e4m3" && dtype != "fp8_e5m2") weight.refuse("dtype", kFormats);
  if (integers && !weight.flag("symmetric", true)) weight.refuse("symmetric", kFormats);
  if (!integers && layout == "per_block") {
    if (!weight.is("block_size", {"[128, 128]"})) weight.refuse("block_size", kFormats);
    return WeightFormat::kFP8Block;
  }
  if (layout == "per_channel") {
    weight.expect("ch_axis", {"0"});  // A square matrix's scales would fit either axis.
  } else if (layout != "per_tensor") {
    weight.refuse("qscheme", kFormats);
  }
  return integers ? WeightFormat::kInt8Row : WeightFormat::kFP8Row;
}

void read_inputs(const Settings& inputs, Scheme& scheme, Quantization& quantization) {
  const bool integers = scheme.format == WeightFormat::kInt8Row;
  const bool blocks = scheme.format == WeightFormat::kFP8Block;
  const bool same_type =
      bits_of(scheme.format) == 8 && inputs.text("dtype") == (integers ? "int8" : "fp8_e4m3");
  const std::string layout = inputs.text("qscheme", "");
  const bool symmetric = !integers || inputs.flag("symmetric", true);
  if (same_type && inputs.flag("is_dynamic", false)) {
    scheme.input = InputRule::kDynamic;
    // An input's channels are its tokens.
    const bool ours = blocks ? inputs.is("group_size", {"128"}) : layout == "per_channel";
    if (!ours || !symmetric) quantization.notes.emplace(kOwnActivations);
  } else if (same_type && !blocks && layout == "per_tensor") {
    scheme.input = InputRule::kStatic;
    scheme.input_zero = !symmetric;
  } else {
    quantization.notes.emplace(kWideActivations);
  }
}

// A list in place of an object quantises in stages.
Scheme read_layer(const Settings& layer, Quantization& quantization) {
  if (layer.has("bias")) layer.refuse("bias", "Use a release that leaves biases unquantised.");
  const std::vector<Settings> weights = layer.children("weight");
  if (weights.empty()) return {};
  if (weights.size() > 1) layer.refuse("weight", kFormats);
  Scheme scheme{.format = read_weights(weights.front()),
                .input = InputRule::kBF16,
                .e5m2 = weights.front().text("dtype") == "fp8_e5m2"};
  const std::vector<Settings> inputs = layer.children("input_tensors");
  if (inputs.size() == 1) read_inputs(inputs.front(), scheme, quantization);
  if (inputs.size() > 1) quantization.notes.emplace(kWideActivations);
  return scheme;
}

}  // namespace

void read_quark(const Settings& declared, Quantization& quantization) {
  declared.child("export").expect("weight_format", {R"("real_quantized")"});
  for (const Settings& algorithm : declared.children("algo_config")) {
    // These leave nothing to do at run time.
    if (!algorithm.is("name", {R"("smooth")", R"("autosmoothquant")", R"("awq")", R"("gptq")",
                               R"("gptaq")", R"("autoround")", R"("qronos")"})) {
      algorithm.refuse("name", kNoTransforms);
    }
  }
  quantization.exempt(declared, "exclude", Match::kGlob);
  const Settings layers = declared.child("layer_quant_config");
  for (const std::string& glob : layers.keys()) {
    quantization.add_rule(layers, glob, Match::kGlob, glob,
                          read_layer(layers.child(glob), quantization));
  }
  const Settings classes = declared.child("layer_type_quant_config");
  quantization.set_usual(read_layer(
      classes.has("Linear") ? classes.child("Linear") : declared.child("global_quant_config"),
      quantization));
}

}  // namespace plait
