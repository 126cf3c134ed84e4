#include "models/deepseek/engram.h"

#include <algorithm>
#include <functional>

#include "base/format.h"

namespace plait::deepseek {

Engram::Engram(const Parts& parts, Range layers)
    : lookup_(parts.config.engram),
      epsilon_(parts.builder.config().norm_epsilon),
      rounds_(parts.config.precision.rounds_inputs) {
  lookup_.tables.clear();
  for (int i = layers.first; i < layers.end(); ++i) {
    const std::optional<int> table = parts.config.layers[i].engram;
    if (!table) continue;
    if (layers_.empty()) first_table_ = *table;
    load_layer(parts, str("layers.{}.engram", i),
               lookup_.tables.emplace_back(parts.config.engram.tables[*table]));
  }
}

void Engram::load_layer(const Parts& parts, const std::string& module, NgramTable& table) {
  WeightSource& source = parts.builder.source();
  const auto rows = static_cast<int64_t>(table.offsets.back() + table.primes.back());
  const int groups = lookup_.width / kMicroGroup;
  const TableOpener codes =
      source.table(module + ".embed.weight", {rows, lookup_.width}, DType::kF8E4M3);
  const TableOpener scales = source.table(module + ".embed.scale", {rows, groups}, DType::kE8M0);
  table_bytes_ += rows * (lookup_.width + groups);
  if (parts.builder.reads_weights()) {
    table.codes = codes();
    table.scales = scales();
  }

  const Dims dims{kStreams, parts.hidden()};
  std::vector<float> weights = source.values(module + ".q_weight", dims, {0.9F, 1.1F});
  std::ranges::transform(weights, source.values(module + ".k_weight", dims, {0.9F, 1.1F}),
                         weights.begin(), std::multiplies());
  layers_.push_back({parts.microscaled({module + ".wkv", (kStreams + 1) * parts.hidden()},
                                       lookup_.format().width, {.adds_to_residual = true}),
                     parts.builder.floats(weights)});
}

void Engram::stage(const Pass& pass) const {
  if (layers_.empty()) return;
  pass.backend.begin_phase(kStaging);
  pass.backend.stage_ngrams({&pass.batch, &lookup_});
}

void Engram::update(const Pass& pass, int table, Tensor streams) const {
  Backend& backend = pass.backend;
  table -= first_table_;
  const Layer& layer = layers_[table];
  auto scope = backend.scratch().scope();
  const Tensor rows = scope.take(streams.rows, layer.keys_and_value.shape.cols, streams.dtype);
  const Tensor kv = scope.take(streams.rows, layer.keys_and_value.shape.rows, streams.dtype);
  backend.begin_phase(kStaging);
  backend.take_ngrams({&pass.batch, &lookup_, table, rows, rounds_});
  backend.begin_phase(kEngram);
  backend.mx_linear({rows, &layer.keys_and_value, kv});
  backend.gate_streams({streams, kv, layer.weights, epsilon_});
}

}  // namespace plait::deepseek
