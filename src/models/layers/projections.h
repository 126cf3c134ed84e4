// The matrix products on either side of a mixer.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/builder.h"
#include "ops/backend.h"

namespace plait {

// One result of an InputProjection, such as q.
struct ProjectionSource {
  std::vector<WeightRows> parts;  // Of one format.
  std::vector<float> bias;        // Or empty.

  // The outputs `own` of a module [rows, cols].
  static ProjectionSource of(ModelBuilder& builder, const std::string& module, int rows, int cols,
                             Range own, bool bias);
};

// A norm and several products of its result, as one op over as few matrices as the formats allow.
class InputProjection {
 public:
  static constexpr size_t kMaxOutputs = 4;

  InputProjection(ModelBuilder& builder, Norm norm, std::span<const ProjectionSource> sources);

  // A result for each source, in order, in memory taken from `scope`.
  std::array<Tensor, kMaxOutputs> apply(Backend& backend, Scratch::Scope& scope, Tensor x) const {
    return apply(backend, scope, x, norm_);
  }
  // With another norm, or with none.
  std::array<Tensor, kMaxOutputs> apply(Backend& backend, Scratch::Scope& scope, Tensor x,
                                        std::optional<Norm> norm) const;

 private:
  struct Merged {
    Matrix weight;
    const float* bias = nullptr;
  };
  struct Place {
    size_t matrix = 0;
    int first = 0;
    int count = 0;
  };

  Norm norm_;
  std::vector<Merged> matrices_;
  std::vector<Place> places_;
};

// residual += W·x + bias, where x is spread over the ranks, each with the columns `own`.
class OutputProjection {
 public:
  OutputProjection(ModelBuilder& builder, const std::string& module, int cols, Range own,
                   bool bias);

  int cols() const { return weight_.shape.cols; }
  void add(Backend& backend, Tensor x, Tensor residual) const { apply(backend, x, residual, true); }
  // Without the residual.
  void write(Backend& backend, Tensor x, Tensor out) const { apply(backend, x, out, false); }

 private:
  void apply(Backend& backend, Tensor x, Tensor out, bool accumulate) const;

  Group group_;
  Matrix weight_;
  const float* bias_;
};

}  // namespace plait
