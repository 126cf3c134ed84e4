// Each quant_method's way of declaring schemes. All throw ConfigError for one that Plait lacks.
#pragma once

#include <string_view>

#include "checkpoint/quantization.h"

namespace plait {

inline constexpr std::string_view kNoTransforms =
    "Plait does not run rotations, sparsity or adapters, and without them the answers would be "
    "nonsense. Use a release of the model that has none.";
inline constexpr std::string_view kFormats =
    "Plait runs FP8 E4M3 or E5M2 (per tensor, channel or 128x128 block), symmetric INT8 (per "
    "tensor or "
    "channel), INT4 in the layouts of GPTQ, AWQ and compressed-tensors, NVFP4 and MXFP4. Use such "
    "a release of the model, or its BF16 one.";
inline constexpr std::string_view kNoActivationOrder =
    "Plait needs each group of weights to be consecutive columns. Use a release that was quantised "
    "without activation order, or with static groups.";

// Quantising activations only buys speed, so a rule that Plait lacks gives way to a finer one.
inline constexpr std::string_view kWideActivations =
    "The checkpoint declares a quantisation of activations that Plait does not have for those "
    "weights. They stay in BF16.";
inline constexpr std::string_view kOwnActivations =
    "The checkpoint declares another kind of dynamic activation scale. Plait uses symmetric ones, "
    "per token, or per 128 inputs with block FP8.";

// The group_size of INT4 weights, as Scheme::group.
inline int read_group(const Settings& settings, int fallback) {
  const int group = settings.integer("group_size", -1, 1 << 22, fallback);
  if (group > 0 && group % 32 != 0) {
    settings.refuse("group_size", "Plait needs a multiple of 32, or -1. Use such a release.");
  }
  return group < 0 ? 0 : group;
}

void read_fp8(const Settings& declared, Quantization& quantization);
void read_compressed_tensors(const Settings& declared, Quantization& quantization);
void read_quark(const Settings& declared, Quantization& quantization);
void read_modelopt(const Settings& declared, Quantization& quantization);
void read_gptq(const Settings& declared, Quantization& quantization);
void read_awq(const Settings& declared, Quantization& quantization);
void read_auto_round(const Settings& declared, Quantization& quantization);

}  // namespace plait
