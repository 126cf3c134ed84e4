#include "checkpoint/cache_scales.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

// As compressed-tensors, ModelOpt, Quark and older files spell them.
using Names = std::array<std::string_view, 4>;
constexpr Names kKeyNames{".k_scale", ".k_proj.k_scale", ".k_proj.output_scale", ".kv_scale"};
constexpr Names kValueNames{".v_scale", ".v_proj.v_scale", ".v_proj.output_scale", ".kv_scale"};
constexpr Names kOtherNames{".q_scale", ".q_proj.q_scale", ".q_proj.output_scale",
                            ".prob_output_scale"};

std::optional<std::string> find(const WeightSource& source, const std::string& module,
                                const Names& names) {
  for (const std::string_view name : names) {
    std::string tensor = module + std::string(name);
    if (source.has(tensor)) return tensor;
  }
  return std::nullopt;
}

std::vector<float> read(WeightSource& source, const std::optional<std::string>& tensor,
                        int kv_heads) {
  constexpr std::string_view kCure = "Drop --kv-cache-dtype, or use another checkpoint.";
  std::vector<float> scales{1};
  if (tensor) scales = source.values(*tensor, source.dims(*tensor), {});
  if (scales.size() == 1) scales.resize(kv_heads, float{scales[0]});
  if (std::ssize(scales) != kv_heads) {
    throw ConfigError(
        str("Tensor {} has {} scales, but an FP8 cache takes one, or one for each of the {} KV "
            "heads. {}",
            tensor.value_or(""), scales.size(), kv_heads, kCure));
  }
  for (const float scale : scales) {
    if (scale > 0 && std::isnormal(scale)) continue;
    throw ConfigError(str("Tensor {} holds {}, which cannot scale an FP8 cache. {}",
                          tensor.value_or(""), scale, kCure));
  }
  return scales;
}

}  // namespace

bool is_cache_scale(std::string_view tensor) {
  constexpr std::string_view kModule = ".self_attn";
  const size_t at = tensor.rfind(kModule);
  if (at == std::string_view::npos) return false;
  const std::string_view name = tensor.substr(at + kModule.size());
  return std::ranges::any_of(
      std::array{kKeyNames, kValueNames, kOtherNames},
      [&](const Names& names) { return std::ranges::count(names, name) > 0; });
}

bool has_cache_scales(const WeightSource& source, const std::string& module) {
  return find(source, module, kKeyNames) || find(source, module, kValueNames);
}

std::vector<float> read_cache_scales(WeightSource& source, const std::string& module,
                                     int kv_heads) {
  if (!has_cache_scales(source, module)) return {};
  std::vector<float> scales = read(source, find(source, module, kKeyNames), kv_heads);
  const std::vector<float> of_values = read(source, find(source, module, kValueNames), kv_heads);
  scales.insert(scales.end(), of_values.begin(), of_values.end());
  return scales;
}

}  // namespace plait
