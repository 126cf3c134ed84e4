#include "checkpoint/quantization.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/format.h"
#include "checkpoint/writers/writers.h"

namespace plait {
namespace {

struct Writer {
  std::string_view method;
  void (*read)(const Settings&, Quantization&);
};

constexpr std::array kWriters{Writer{"fp8", read_fp8},
                              Writer{"compressed-tensors", read_compressed_tensors},
                              Writer{"quark", read_quark},
                              Writer{"modelopt", read_modelopt},
                              Writer{"gptq", read_gptq},
                              Writer{"awq", read_awq},
                              Writer{"auto-round", read_auto_round}};

// The tensors of such a model can look ordinary. Each writer has its own name for the setting.
void refuse_transforms(const Settings& declared) {
  for (const std::string& key : declared.keys()) {
    for (const char* word : {"rotat", "hadamard", "spinquant", "transform_", "spars", "adapter"}) {
      if (key.find(word) != std::string::npos && !declared.is_blank(key)) {
        declared.refuse(key, kNoTransforms);
      }
    }
  }
}

}  // namespace

void Quantization::add_rule(const Settings& declared, std::string_view key, Match match,
                            const std::string& pattern, const Scheme& scheme) {
  try {
    patterns_.add(match, pattern);
  } catch (const Error& error) {
    declared.refuse(
        key, str("The pattern \"{}\" does not compile: {}. Correct it.", pattern, error.what()));
  }
  schemes_.push_back(scheme);
}

void Quantization::exempt(const Settings& declared, std::string_view key, Match match) {
  for (const std::string& name : declared.texts(key)) {
    const bool regex = name.starts_with("re:");
    add_rule(declared, key, regex ? Match::kRegex : match, name.substr(regex ? 3 : 0), {});
  }
}

Scheme Quantization::scheme_of(const std::string& module) const {
  const std::optional<size_t> rule = patterns_.first_match(module);
  return rule ? schemes_[*rule] : usual_;
}

Scheme Quantization::scheme_of(const std::string& module, WeightFormat format) const {
  if (const Scheme own = scheme_of(module); own.format == format) return own;
  const Scheme* other = any_scheme(format);
  return other != nullptr ? *other : Scheme{.format = format, .zeros = true};
}

bool Quantization::quantizes_weights() const {
  const auto quantized = [](const Scheme& scheme) { return scheme.format != WeightFormat::kBF16; };
  return quantized(usual_) || std::ranges::any_of(schemes_, quantized);
}

const Scheme* Quantization::any_scheme(WeightFormat format) const {
  if (usual_.format == format) return &usual_;
  const auto found = std::ranges::find(schemes_, format, &Scheme::format);
  return found == schemes_.end() ? nullptr : &*found;
}

Quantization read_quantization(const Settings& declared) {
  Quantization quantization;
  if (declared.keys().empty()) return quantization;
  if (declared.has("quant_method")) {
    quantization.method = declared.text("quant_method");
  } else if (declared.has("quant_algo") || declared.has("kv_cache_quant_algo")) {
    quantization.method = "modelopt";
  }
  const auto writer = std::ranges::find(kWriters, quantization.method, &Writer::method);
  if (writer == kWriters.end()) {
    std::string methods;
    for (const Writer& known : kWriters) {
      methods += str("{}{}", methods.empty() ? "" : ", ", known.method);
    }
    declared.refuse(
        "quant_method",
        str("Plait reads {}. Use such a release of the model, or its BF16 one.", methods));
  }
  refuse_transforms(declared);
  writer->read(declared, quantization);
  declared.ignore_all();  // Most of what writers record is how they calibrated.
  return quantization;
}

}  // namespace plait
