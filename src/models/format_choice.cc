#include "models/format_choice.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

// A name that vLLM has for a reader or a kernel, and what it implies of the checkpoint.
struct Claim {
  std::string_view name;
  std::string_view method;  // Or empty for any.
  std::optional<WeightFormat> format;
};

constexpr auto kClaims = std::to_array<Claim>({
    {"gptq", "gptq"},
    {"gptq_marlin", "gptq"},
    {"auto_gptq", "gptq"},
    {"awq", "awq"},
    {"awq_marlin", "awq"},
    {"auto_awq", "awq"},
    {"moe_wna16", "", WeightFormat::kInt4},
    {"auto-round", "auto-round"},
    {"inc", "auto-round"},
    {"compressed-tensors", "compressed-tensors"},
    {"quark", "quark"},
    {"modelopt", "modelopt"},
    {"modelopt_mixed", "modelopt"},
    {"modelopt_fp4", "modelopt", WeightFormat::kNVFP4},
    {"mxfp4", "", WeightFormat::kMXFP4},
});

// "quantised by modelopt (FP8 per channel, NVFP4)"
std::string describe(const Quantization& declared) {
  std::string formats;
  for (const WeightFormat format :
       {WeightFormat::kFP8Block, WeightFormat::kFP8Tile, WeightFormat::kFP8Row,
        WeightFormat::kInt8Row, WeightFormat::kInt4, WeightFormat::kNVFP4, WeightFormat::kMXFP4}) {
    if (declared.declares(format))
      formats += str("{}{}", formats.empty() ? "" : ", ", name_of(format));
  }
  return formats.empty() ? "not quantised" : str("quantised by {} ({})", declared.method, formats);
}

void check_claim(const std::string& name, const Quantization& declared) {
  const auto claim = std::ranges::find(kClaims, name, &Claim::name);
  if (claim == kClaims.end()) {
    std::string names = "fp8, int8";
    for (const Claim& known : kClaims) names += str(", {}", known.name);
    throw ConfigError(str("--quantization takes one of {}, not \"{}\".", names, name));
  }
  if ((claim->method.empty() || claim->method == declared.method) &&
      (!claim->format || declared.declares(*claim->format))) {
    return;
  }
  throw ConfigError(
      str("--quantization {} does not fit this checkpoint, which is {}. Drop the flag: formats are "
          "read from the files, and only fp8 and int8 are made at load.",
          name, describe(declared)));
}

}  // namespace

FormatChoice choose_formats(const FormatOptions& options, const Quantization& declared) {
  FormatChoice choice{.bf16_activations = options.bf16_activations};
  const std::string& name = options.quantization;
  if (declared.declares(WeightFormat::kFP8Tile) && (options.requantize || name == "int8")) {
    throw ConfigError(str(
        "{} does not fit this model, whose weights run only in their published formats. Drop it.",
        options.requantize ? "--requantize" : "--quantization int8"));
  }
  if (name != "fp8" && name != "int8") {
    if (options.requantize) {
      throw ConfigError("--requantize needs a format. Add --quantization fp8 or int8.");
    }
    if (!name.empty()) check_claim(name, declared);
    return choice;
  }
  const WeightFormat target = name == "fp8" ? WeightFormat::kFP8Row : WeightFormat::kInt8Row;
  choice.from_quantized = declared.quantizes_weights();
  if (!choice.from_quantized || options.requantize) {
    choice.target = target;
  } else if (!declared.declares(target) &&
             !(name == "fp8" && (declared.declares(WeightFormat::kFP8Block) ||
                                 declared.declares(WeightFormat::kFP8Tile)))) {
    throw ConfigError(
        str("--quantization {} does not fit this checkpoint, which is {}. Drop the flag, or add "
            "--requantize to round its weights a second time.",
            name, describe(declared)));
  }
  return choice;
}

}  // namespace plait
