// What all the parts of DeepSeek-V4.1 are built from.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "models/layers/token_table.h"

namespace plait::deepseek {

// Names for Backend::begin_phase.
inline constexpr std::string_view kAttention = "attention";
inline constexpr std::string_view kCompressor = "compressor";
inline constexpr std::string_view kIndexer = "indexer";
inline constexpr std::string_view kCandidates = "candidates";
inline constexpr std::string_view kExperts = "MoE";
inline constexpr std::string_view kMixing = "stream mixing";
inline constexpr std::string_view kEngram = "Engram forward";
inline constexpr std::string_view kStaging = "Engram staging";
inline constexpr std::string_view kEnds = "embedding, head and sampling";

// A sublayer's normalised input.
struct Input {
  Tensor exact;    // For BF16 matrices.
  Tensor rounded;  // For microscaled ones.
};

struct Module {
  std::string name;
  int rows = 0;
  // The rank's share. Absent: all.
  std::optional<Range> own_rows;
  std::optional<Range> own_cols;
};

struct Parts {
  ModelBuilder& builder;
  const DeepSeekConfig& config;
  int drafts = 0;  // That the state needs room for.

  int hidden() const { return builder.config().hidden; }
  const Shard& shard() const { return builder.shard(); }
  // The modules' rows, stacked. Throws ConfigError for one that is in neither published format.
  Matrix microscaled(std::span<const Module> modules, int cols, const MatrixUse& use = {}) const;
  Matrix microscaled(const Module& module, int cols, const MatrixUse& use = {}) const {
    return microscaled({&module, 1}, cols, use);
  }
  Matrix plain(std::span<const Module> modules, int cols, const MatrixUse& use = {}) const;
  Matrix plain(const Module& module, int cols, const MatrixUse& use = {}) const {
    return plain({&module, 1}, cols, use);
  }
  TokenTable by_token(const std::string& module, int cols, const MatrixUse& use = {}) const {
    return {builder, builder.linear(module, builder.config().vocabulary, cols, Precision::kFull),
            use};
  }
  EntryFormat cache_format(int width, Rounding rounding) const {
    return {width, config.precision.packs_caches ? rounding : Rounding::kNone,
            config.precision.activations};
  }
};

}  // namespace plait::deepseek
