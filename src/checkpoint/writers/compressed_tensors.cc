// "compressed-tensors", which llm-compressor writes.
#include <utility>

#include "checkpoint/writers/writers.h"

namespace plait {
namespace {

void expect_format(const Settings& settings) {
  settings.expect("format", {R"("dense")", R"("float-quantized")", R"("int-quantized")",
                             R"("naive-quantized")", R"("pack-quantized")", R"("mixed-precision")",
                             R"("nvfp4-pack-quantized")", R"("mxfp4-pack-quantized")"});
}

Scheme read_weights(const Settings& weights) {
  weights.expect("type", {R"("int")", R"("float")"});
  const bool integers = weights.text("type", "int") == "int";
  const int bits = weights.integer("num_bits", 1, 64, 8);
  const std::string strategy =
      weights.text("strategy", weights.has("group_size") ? "group" : "tensor");
  const bool by_row = strategy == "tensor" || strategy == "channel";
  const bool symmetric = weights.flag("symmetric", true);
  if (bits != 4 && bits != 8) weights.refuse("num_bits", kFormats);

  if (bits == 4 && integers) {
    if (strategy != "group" && strategy != "channel") weights.refuse("strategy", kFormats);
    if (weights.is("actorder", {R"("group")", R"("dynamic")", "true"})) {
      weights.refuse("actorder", kNoActivationOrder);
    }
    return {.format = WeightFormat::kInt4, .group = read_group(weights, -1), .zeros = !symmetric};
  }
  if (!symmetric) weights.refuse("symmetric", kFormats);
  if (bits == 4) {
    if (strategy != "group" && strategy != "tensor_group") weights.refuse("strategy", kFormats);
    const bool nvidia = strategy == "tensor_group";
    if (!weights.is("group_size", {nvidia ? "16" : "32"})) weights.refuse("group_size", kFormats);
    return {.format = nvidia ? WeightFormat::kNVFP4 : WeightFormat::kMXFP4};
  }
  if (by_row) return {.format = integers ? WeightFormat::kInt8Row : WeightFormat::kFP8Row};
  if (integers || strategy != "block") weights.refuse("strategy", kFormats);
  if (!weights.is("block_structure", {"[128, 128]"})) weights.refuse("block_structure", kFormats);
  return {.format = WeightFormat::kFP8Block};
}

void read_inputs(const Settings& inputs, Scheme& scheme, Quantization& quantization) {
  scheme.input = InputRule::kBF16;
  if (inputs.keys().empty()) return;
  const bool integers = scheme.format == WeightFormat::kInt8Row;
  const bool blocks = scheme.format == WeightFormat::kFP8Block;
  const bool same_type = bits_of(scheme.format) == 8 && inputs.integer("num_bits", 1, 64, 8) == 8 &&
                         inputs.text("type", "int") == (integers ? "int" : "float");
  const bool symmetric = inputs.flag("symmetric", true);
  if (same_type && inputs.is("dynamic", {"true"})) {
    scheme.input = InputRule::kDynamic;
    const bool ours =
        blocks ? inputs.is("group_size", {"128"}) : inputs.is("strategy", {R"("token")"});
    if (!ours || !symmetric) quantization.notes.emplace(kOwnActivations);
  } else if (same_type && !blocks && inputs.text("strategy", "tensor") == "tensor") {
    scheme.input = InputRule::kStatic;
    scheme.input_zero = integers && !symmetric;
  } else {
    quantization.notes.emplace(kWideActivations);
  }
}

}  // namespace

void read_compressed_tensors(const Settings& declared, Quantization& quantization) {
  expect_format(declared);
  quantization.exempt(declared, "ignore", Match::kExact);
  // Whichever groups they are in, a name beats a regular expression, and that beats the class.
  std::vector<std::pair<std::string, Scheme>> expressions;
  const Settings groups = declared.child("config_groups");
  for (const std::string& name : groups.keys()) {
    const Settings group = groups.child(name);
    if (!group.has("weights")) continue;
    expect_format(group);
    Scheme scheme = read_weights(group.child("weights"));
    read_inputs(group.child("input_activations"), scheme, quantization);
    if (!group.has("targets")) quantization.set_usual(scheme);
    for (const std::string& target : group.texts("targets")) {
      if (target == "Linear") {
        quantization.set_usual(scheme);
      } else if (target.starts_with("re:")) {
        expressions.emplace_back(target.substr(3), scheme);
      } else {
        quantization.add_rule(group, "targets", Match::kPrefix, target, scheme);
      }
    }
  }
  for (const auto& [expression, scheme] : expressions) {
    quantization.add_rule(declared, "config_groups", Match::kRegex, expression, scheme);
  }
}

}  // namespace plait
