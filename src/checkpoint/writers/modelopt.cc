// "modelopt", from NVIDIA. Its config_groups can contradict its quant_algo, and are not read.
#include "checkpoint/writers/writers.h"

namespace plait {
namespace {

Scheme read_algorithm(const Settings& settings, Quantization& quantization) {
  const std::string algorithm = settings.text("quant_algo");
  if (algorithm == "FP8") return {.format = WeightFormat::kFP8Row, .input = InputRule::kStatic};
  if (algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return {.format = WeightFormat::kFP8Row};
  if (algorithm == "NVFP4") {
    quantization.notes.emplace(kWideActivations);
  } else if (algorithm != "W4A16_NVFP4") {
    settings.refuse("quant_algo",
                    "Plait reads FP8, FP8_PER_CHANNEL_PER_TOKEN, NVFP4, W4A16_NVFP4 and "
                    "MIXED_PRECISION of those. Use such a release of the model, or its BF16 one.");
  }
  settings.expect("group_size", {"16"});
  return {.format = WeightFormat::kNVFP4};
}

}  // namespace

void read_modelopt(const Settings& declared, Quantization& quantization) {
  const bool has_cache = declared.has("kv_cache_quant_algo") || declared.has("kv_cache_scheme");
  if (has_cache && !declared.has("quant_algo")) return;
  quantization.exempt(declared, "ignore", Match::kGlob);
  quantization.exempt(declared, "exclude_modules", Match::kGlob);
  if (declared.text("quant_algo") != "MIXED_PRECISION") {
    quantization.set_usual(read_algorithm(declared, quantization));
    return;
  }
  const Settings layers = declared.child("quantized_layers");
  if (layers.keys().empty()) {
    declared.refuse("quantized_layers", "MIXED_PRECISION needs it. Download the model again.");
  }
  for (const std::string& name : layers.keys()) {
    quantization.add_rule(layers, name, Match::kPrefix, name,
                          read_algorithm(layers.child(name), quantization));
  }
}

}  // namespace plait
