// What the flags make of a checkpoint's formats.
#pragma once

#include <optional>
#include <string>

#include "checkpoint/quantization.h"

namespace plait {

struct FormatOptions {
  std::string quantization;  // fp8 or int8; or one of vLLM's names, which must fit the checkpoint.
  bool requantize = false;
  bool bf16_activations = false;
  DType activations = DType::kBF16;  // Or F32, for DeepSeek on the reference back end.
};

struct FormatChoice {
  std::optional<WeightFormat> target;  // What matrices are converted to at load.
  bool from_quantized = false;         // Those that are quantised already, or else those in BF16.
  bool bf16_activations = false;
};

// Throws ConfigError if the options do not fit the checkpoint.
FormatChoice choose_formats(const FormatOptions& options, const Quantization& declared);

}  // namespace plait
