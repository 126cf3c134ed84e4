#include "models/builder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/format.h"
#include "checkpoint/conversion.h"

namespace plait {

std::string summarize(const WeightTotals& totals) {
  const auto parameters = static_cast<double>(totals.parameters);
  std::string text = parameters < 1e9 ? str(", {:.1f}M parameters", parameters / 1e6)
                                      : str(", {:.1f}B parameters", parameters / 1e9);
  const char* separator = ", ";
  for (const auto& [format, bytes] : totals.matrix_bytes) {
    text +=
        str("{}{} of {}", std::exchange(separator, " and "), format_bytes(bytes), name_of(format));
  }
  return text;
}

ModelBuilder::ModelBuilder(const ModelConfig& config, WeightSource& source,
                           const FormatChoice& choice, const Destination* destination,
                           const Shard& shard)
    : config_(config), source_(source), choice_(choice), destination_(destination), shard_(shard) {}

ModelBuilder::ModelBuilder(ModelBuilder& model, const ModelConfig& config, WeightSource& source)
    : ModelBuilder(config, source, model.choice_, model.destination_,
                   &source == &model.source_ ? model.shard_ : Shard()) {
  model_ = &model;
}

WeightRows ModelBuilder::linear(const std::string& module, int rows, int cols,
                                Precision precision) {
  return in_chosen_format(source_.linear(module, rows, cols, precision), precision);
}

WeightRows ModelBuilder::reader(const std::string& module, int rows, Precision precision) {
  return linear(module, rows, config_.hidden, precision);
}

WeightRows ModelBuilder::writer(const std::string& module, int cols) {
  return linear(module, config_.hidden, cols);
}

std::vector<WeightRows> ModelBuilder::stack(const std::string& tensor, int count, int rows,
                                            int cols) {
  std::vector<WeightRows> matrices = source_.stack(tensor, count, rows, cols);
  for (WeightRows& matrix : matrices) matrix = in_chosen_format(std::move(matrix), Precision::kAny);
  return matrices;
}

WeightRows ModelBuilder::in_chosen_format(WeightRows rows, Precision precision) {
  const WeightFormat stored = rows.shape.format;
  const bool quantized = stored != WeightFormat::kBF16;
  if (bits_of(stored) == 4 && rows.shape.cols % 32 != 0) {
    throw ConfigError(
        str("Tensor {} has {} inputs, and with four bits Plait needs a multiple of 32. Use a "
            "checkpoint that leaves it unquantised.",
            rows.name, rows.shape.cols));
  }
  if (precision == Precision::kFull && quantized) {
    totals_.expanded.push_back(rows.name);
    rows = convert(rows, WeightFormat::kBF16);
  } else if (precision == Precision::kAny && choice_.target && stored != choice_.target &&
             quantized == choice_.from_quantized) {
    ++totals_.converted;
    rows = convert(rows, *choice_.target);
  }
  if (choice_.bf16_activations && bits_of(rows.shape.format) == 8) {
    rows.shape.input = {.kind = InputRule::kBF16};
  }
  return rows;
}

std::vector<float> ModelBuilder::bias(const std::string& module, int size, bool present) {
  if (!present) return {};
  const float limit = 0.1F * dummy_residual_gain();
  return source_.values(module + ".bias", {size}, {-limit, limit});
}

Matrix ModelBuilder::matrix(std::span<const WeightRows> parts, const MatrixUse& use) {
  MatrixSource source{.shape = stacked_shape(parts)};
  MatrixShape& shape = source.shape;
  shape.count = use.count;
  shape.rows /= use.count;
  shape.gated = use.gated;
  count(shape, use);
  if (destination_ == nullptr) return {.shape = shape};

  if (const auto seed = source_.dummy_seed(parts.front().name)) {
    source.dummy = {.seed = *seed, .limit = dummy_limit(shape.cols, use)};
  } else {
    source.parts = read_parts(parts, shape, destination_->pool);
  }
  Matrix matrix = destination_->backend.load_matrix(source);
  source_.release_pages();
  if (destination_->on_progress) {
    destination_->on_progress(totals_.bytes + (model_ == this ? 0 : model_->totals_.bytes));
  }
  return matrix;
}

void ModelBuilder::count(const MatrixShape& shape, const MatrixUse& use) {
  totals_.parameters += uint64_t{1} * shape.count * shape.rows * shape.cols;
  totals_.parameters_per_token +=
      std::llround(use.share_read * shape.count * shape.rows * shape.cols);
  totals_.bytes += shape.bytes();
  totals_.bytes_per_token += std::llround(use.share_read * static_cast<double>(shape.bytes()));
  totals_.matrix_bytes[shape.format] += shape.bytes();
  if (std::ranges::count(totals_.formats, describe_format(shape), describe_format) == 0) {
    totals_.formats.push_back(shape);
  }
}

const void* ModelBuilder::upload(std::span<const std::byte> bytes) {
  totals_.bytes += bytes.size();
  totals_.bytes_per_token += bytes.size();
  if (destination_ == nullptr || bytes.empty()) return nullptr;
  Device& device = destination_->backend.device();
  return model_->buffers_.emplace_back(device.upload(bytes.data(), bytes.size())).get();
}

const float* ModelBuilder::floats(const std::string& tensor, const Dims& dims, DummyRange range) {
  return floats(source_.values(tensor, dims, range));
}

Norm ModelBuilder::norm(const std::string& module, int width, DummyRange range) {
  const float centre = config_.family.hybrid ? 1 : 0;
  std::vector<float> weight =
      source_.values(module + ".weight", {width}, {range.low - centre, range.high - centre});
  for (float& value : weight) value += centre;
  return {floats(weight), config_.norm_epsilon};
}

Rope ModelBuilder::rope() {
  return {.frequencies = floats(config_.rope.frequencies),
          .pairs = static_cast<int>(config_.rope.frequencies.size()),
          .magnitude = config_.rope.magnitude};
}

StateId ModelBuilder::declare(const StateDecl& state) {
  model_->states_.push_back(state);
  return static_cast<StateId>(model_->states_.size()) - 1;
}

void ModelBuilder::complete(ModelInfo& info) const {
  if (whole_ == nullptr) return;
  info.summary = whole_->summary;
  info.attention_parity_tokens = whole_->attention_parity_tokens;
  info.most_drafts = whole_->most_drafts;
  info.drafter_summary = whole_->drafter_summary;
}

// A dummy matrix keeps its input's variance, and so an embedding has a length of about 1.
float ModelBuilder::dummy_limit(int cols, const MatrixUse& use) const {
  return std::sqrt(3.0F / cols) * (use.adds_to_residual ? dummy_residual_gain() : 1);
}

// Random layers add much the same vector to every token. If that outgrew the embedding, all tokens
// would choose the same experts, and a benchmark would read too few weights. So all the layers
// together may add only a fraction of the embedding's length.
float ModelBuilder::dummy_residual_gain() const {
  constexpr float kFraction = 0.35F;
  return kFraction / std::sqrt(2.0F * config_.layers.size() * config_.hidden);
}

}  // namespace plait
