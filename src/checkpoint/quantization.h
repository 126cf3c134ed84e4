// What config.json declares about quantisation. Stored tensors decide each module's format; this
// rules out schemes that their shapes would not reveal, and gives dummy weights their formats.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "checkpoint/settings.h"
#include "ops/weights.h"

namespace plait {

struct Quantization {
  WeightFormat format = WeightFormat::kBF16;
  std::set<std::string, std::less<>> exempt;  // Modules, or dotted prefixes of their names.
  bool has_patterns = false;                  // Regular expressions choose modules too.

  WeightFormat format_of(std::string_view module) const;
};

// `declared` is quantization_config. Throws ConfigError for a scheme that has no weight format.
Quantization read_quantization(const Settings& declared);

}  // namespace plait
