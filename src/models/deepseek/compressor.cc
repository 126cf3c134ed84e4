#include "models/deepseek/compressor.h"

#include <array>

#include "base/format.h"

namespace plait::deepseek {

Compressor::Compressor(const Parts& parts, const std::string& module, int ratio,
                       const float* frequencies)
    : frequencies_(frequencies),
      norm_(parts.builder.norm(module + ".compressor.norm", kLatentWidth)),
      key_(parts.plain({module + ".indexer.wk", kIndexWidth}, kLatentWidth)),
      key_norm_(parts.builder.norm(module + ".indexer.k_norm", kIndexWidth)),
      records_{.latents = {parts.cache_format(kLatentWidth, Rounding::kN4),
                           ratio,
                           {},
                           parts.shard().deal()},
               .keys = {parts.cache_format(kIndexWidth, Rounding::kF4),
                        ratio,
                        {},
                        parts.shard().deal()}},
      open_{.drafts = parts.drafts} {
  if (const int round = parts.shard().deal().round(); round * ratio > kPageTokens) {
    throw ConfigError(str("A page has {} of its records, and a round of the ranks would take {}.",
                          kPageTokens / ratio, round));
  }
  const std::array<Module, 2> both{
      {{module + ".compressor.wkv", kLatentWidth}, {module + ".compressor.wgate", kLatentWidth}}};
  values_and_gates_ = parts.plain(std::span(both).first(ratio), parts.hidden());
  records_.latent_state = parts.builder.declare(records_.latents.state());
  records_.key_state = parts.builder.declare(records_.keys.state());
  if (ratio > 1) open_state_ = parts.builder.declare(open_.state());
}

void Compressor::forward(const Pass& pass, Tensor x) const {
  Backend& backend = pass.backend;
  const int ratio = records_.latents.ratio;
  auto scope = backend.scratch().scope();
  const Tensor projected = scope.take(x.rows, ratio * kLatentWidth, DType::kF32);
  const Tensor pooled = scope.take(x.rows, kLatentWidth, x.dtype);
  const Tensor keys = scope.take(x.rows, kIndexWidth, x.dtype);
  OpenGroups open = open_;
  if (ratio > 1) open.place = pass.state.fixed(open_state_);

  backend.begin_phase(kCompressor);
  backend.linear({.x = x, .projection = {.weight = &values_and_gates_, .out = projected}});
  backend.pool_groups({&pass.batch, ratio, projected, open, norm_, pooled});
  backend.linear({.x = pooled, .projection = {.weight = &key_, .out = keys}});
  backend.store_entries({&pass.batch, pooled, {}, frequencies_, records_.placed_latents(pass)});
  backend.store_entries({&pass.batch, keys, key_norm_, frequencies_, records_.placed_keys(pass)});
}

}  // namespace plait::deepseek
