#include "models/builder.h"

#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

MatrixShape stacked_shape(std::span<const WeightRows> parts, const MatrixUse& use) {
  const WeightRows& first = parts.front();
  int64_t rows = 0;
  for (const WeightRows& part : parts) {
    if (part.format != first.format) {
      throw ConfigError(
          str("Tensor {} is {} and {} is {}, but Plait runs them as one matrix. Use a checkpoint "
              "that quantises both or neither.",
              first.name, name_of(first.format), part.name, name_of(part.format)));
    }
    rows += part.part.rows;
  }
  return {first.format, use.count, static_cast<int>(rows / use.count), first.cols, use.gated};
}

}  // namespace

ModelBuilder::ModelBuilder(const ModelConfig& config, WeightSource& source, Backend* backend,
                           Progress on_progress)
    : config_(config), source_(source), backend_(backend), on_progress_(std::move(on_progress)) {}

WeightRows ModelBuilder::reader(const std::string& module, int rows, Precision precision) {
  return source_.linear(module, rows, config_.hidden, precision);
}

WeightRows ModelBuilder::writer(const std::string& module, int cols) {
  return source_.linear(module, config_.hidden, cols, Precision::kAny);
}

std::vector<float> ModelBuilder::bias(const std::string& module, int size, bool present) {
  if (!present) return {};
  const float limit = 0.1F * dummy_residual_gain();
  return source_.values(module + ".bias", {size}, {-limit, limit});
}

Matrix ModelBuilder::matrix(std::span<const WeightRows> parts, const MatrixUse& use) {
  MatrixSource source{.shape = stacked_shape(parts, use)};
  const MatrixShape& shape = source.shape;
  totals_.parameters += uint64_t{1} * shape.count * shape.rows * shape.cols;
  totals_.parameters_per_token +=
      std::llround(use.share_read * shape.count * shape.rows * shape.cols);
  totals_.bytes += shape.bytes();
  totals_.bytes_per_token += std::llround(use.share_read * static_cast<double>(shape.bytes()));
  totals_.matrix_bytes[shape.format] += shape.bytes();
  if (backend_ == nullptr) return {.shape = shape};

  if (const auto seed = source_.dummy_seed(parts.front().name)) {
    source.dummy = {.seed = *seed, .limit = dummy_limit(shape.cols, use)};
  } else {
    for (const WeightRows& part : parts) source.parts.push_back(part.part);
  }
  Matrix matrix = backend_->load_matrix(source);
  if (on_progress_) on_progress_(totals_.bytes);
  return matrix;
}

const float* ModelBuilder::floats(std::span<const float> values) {
  totals_.parameters += values.size();
  totals_.bytes += values.size_bytes();
  totals_.bytes_per_token += values.size_bytes();
  if (backend_ == nullptr || values.empty()) return nullptr;
  buffers_.push_back(backend_->device().upload(values.data(), values.size_bytes()));
  return static_cast<const float*>(buffers_.back().get());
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

StateId ModelBuilder::declare(const StateDecl& state) {
  states_.push_back(state);
  return static_cast<StateId>(states_.size()) - 1;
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
