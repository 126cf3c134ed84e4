// What a folder declares about quantisation. Stored tensors decide each module's format; this rules
// out schemes that their shapes would not reveal, says what they cannot, and gives dummy weights
// their formats.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/module_patterns.h"
#include "checkpoint/settings.h"
#include "ops/weights.h"

namespace plait {

// How a module is said to be quantised. The default is not at all.
struct Scheme {
  WeightFormat format = WeightFormat::kBF16;
  InputRule::Kind input = InputRule::kDynamic;  // With eight bits.
  bool input_zero = false;                      // A static INT8 rule has a zero point.
  int group = 0;                                // kInt4. 0 is the whole row.
  bool zeros = false;                           // kInt4
  bool e5m2 = false;                            // FP8
};

class Quantization {
 public:
  std::string method;  // quant_method, or empty.
  // What GPTQ's layout took from its zero points. Absent if the method does not use that layout.
  std::optional<int> gptq_zero_offset;
  std::set<std::string> notes;  // For the log: where Plait will not do quite what is declared.

  // The first rule that matches a module applies. `key` is where `declared` has the pattern.
  void add_rule(const Settings& declared, std::string_view key, Match match,
                const std::string& pattern, const Scheme& scheme);
  // Exempts each entry of the list `key`. One that starts with "re:" is a regular expression.
  void exempt(const Settings& declared, std::string_view key, Match match);
  // For modules that no rule matches.
  void set_usual(const Scheme& scheme) { usual_ = scheme; }

  Scheme scheme_of(const std::string& module) const;
  // For a module that is known to be stored in `format`, whatever the lists say.
  Scheme scheme_of(const std::string& module, WeightFormat format) const;
  bool declares(WeightFormat format) const { return any_scheme(format) != nullptr; }
  bool quantizes_weights() const;

 private:
  const Scheme* any_scheme(WeightFormat format) const;

  ModulePatterns patterns_;
  std::vector<Scheme> schemes_;  // One for each pattern.
  Scheme usual_;
};

// `declared` is quantization_config, or what hf_quant_config.json has in its place. Throws
// ConfigError for a scheme that has no weight format.
Quantization read_quantization(const Settings& declared);

// The same for DeepSeek's own formats, from the top level of config.json.
Quantization read_microscaled(const Settings& root);

}  // namespace plait
