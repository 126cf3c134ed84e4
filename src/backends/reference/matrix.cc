#include "backends/reference/matrix.h"

#include <algorithm>
#include <memory>

#include "ops/dummy.h"
#include "ops/linear.h"

namespace plait::reference {
namespace {

// What Matrix::elements points to.
struct Weights {
  std::optional<DummyWeights> dummy;
  std::vector<uint16_t> elements;  // As BF16, which holds the elements of every format.
  std::vector<double> scales;      // For each row, one for each group of its columns.
};

int group_cols(const MatrixShape& shape) {
  return shape.scale_cols() > 0 ? shape.scale_cols() : shape.cols;
}

float nibble_value(WeightFormat format, int nibble, int zero) {
  return format == WeightFormat::kInt4 ? static_cast<float>(nibble - zero) : e2m1_to_float(nibble);
}

void append(Weights& weights, const MatrixShape& shape, const MatrixPart& part) {
  PLAIT_CHECK(shape.format == WeightFormat::kBF16 || size_of(part.dtype) == 1);
  const size_t groups = ceil_div(shape.cols, group_cols(shape));
  for (size_t row = 0; row < static_cast<size_t>(part.rows); ++row) {
    for (int col = 0; col < shape.cols; ++col) {
      const size_t i = row * shape.cols + col;
      if (bits_of(shape.format) > 4) {
        weights.elements.push_back(float_to_bf16(load_as_float(part.data, part.dtype, i)));
        continue;
      }
      const int nibble = static_cast<const uint8_t*>(part.data)[i / 2] >> (i % 2 * 4) & 15;
      const int zero = shape.zeros ? part.zeros[row * groups + col / shape.group] : kInt4Zero;
      weights.elements.push_back(float_to_bf16(nibble_value(shape.format, nibble, zero)));
    }
    const size_t scale_row = row / shape.scale_rows();
    for (size_t group = 0; group < groups; ++group) {
      double scale = has_row_scales(shape.format) ? part.row_scales[row] : 1;
      if (shape.scale_cols() > 0) {
        scale *= load_as_float(part.scales, part.scale_dtype, scale_row * groups + group);
      }
      weights.scales.push_back(scale);
    }
  }
}

double dummy_element(const DummyWeights& dummy, const MatrixShape& shape, uint64_t index) {
  const WeightFormat format = shape.format;
  if (bits_of(format) == 4) {
    return nibble_value(format, static_cast<int>(dummy_nibble(format, dummy.seed, index)),
                        kInt4Zero);
  }
  const float unit = dummy_unit(dummy.seed, index);
  if (format == WeightFormat::kBF16) return round_to_bf16(unit * dummy.limit);
  if (format == WeightFormat::kInt8Row) return std::nearbyint(unit * 127);
  if (shape.e5m2) return e5m2_to_float(dummy_e5m2(unit));
  return e4m3_to_float(float_to_e4m3(unit * kE4M3Max));
}

// a · x̂[k]: what a product sees of its quantised input. The contract does this step in FP32.
void quantize(const MatrixShape& shape, std::span<double> x) {
  const bool integers = shape.format == WeightFormat::kInt8Row;
  const InputRule& rule = shape.input;
  const size_t width = group_cols(shape);
  for (size_t first = 0; first < x.size(); first += width) {
    const auto group = x.subspan(first, std::min(width, x.size() - first));
    float range = kMinActivationRange;
    for (const double value : group) range = std::max(range, std::fabs(static_cast<float>(value)));
    const float scale =
        rule.kind == InputRule::kStatic ? rule.scale : range / (integers ? 127 : kE4M3Max);
    for (double& value : group) {
      const float scaled = static_cast<float>(value) * (1 / scale);
      value = double{scale} * (integers ? std::clamp<double>(std::nearbyint(scaled),
                                                             -128 - rule.zero, 127 - rule.zero)
                                        : e4m3_to_float(float_to_e4m3(scaled)));
    }
  }
}

}  // namespace

Matrix load_matrix(const MatrixSource& source) {
  const MatrixShape& shape = source.shape;
  auto weights = std::make_shared<Weights>();
  weights->dummy = source.dummy;
  for (const MatrixPart& part : source.parts) append(*weights, shape, part);
  PLAIT_CHECK(weights->elements.size() ==
              (source.dummy ? 0 : size_t{1} * shape.count * shape.rows * shape.cols));
  return {.shape = shape, .elements = weights};
}

Vector weight_row(const Matrix& matrix, int index, int row) {
  const MatrixShape& shape = matrix.shape;
  PLAIT_CHECK(index >= 0 && index < shape.count && row >= 0 && row < shape.rows);
  const auto& weights = *static_cast<const Weights*>(matrix.elements.get());
  const size_t flat_row = size_t{1} * index * shape.rows + row;
  const int width = group_cols(shape);
  const int groups = ceil_div(shape.cols, width);
  const double scale = weights.dummy ? dummy_scale(shape.format, weights.dummy->limit) : 0;
  Vector values(shape.cols);
  for (int col = 0; col < shape.cols; ++col) {
    const size_t element = flat_row * shape.cols + col;
    values[col] = weights.dummy ? dummy_element(*weights.dummy, shape, element) * scale
                                : bf16_to_float(weights.elements[element]) *
                                      weights.scales[flat_row * groups + col / width];
  }
  return values;
}

std::vector<Vector> raw_products(const Matrix& matrix, int index, std::vector<Vector> inputs) {
  if (inputs.empty()) return {};
  const MatrixShape& shape = matrix.shape;
  if (shape.quantizes_input()) {
    for (Vector& x : inputs) quantize(shape, x);
  }
  std::vector<Vector> outputs(inputs.size(), Vector(shape.rows));
  for_each_index(shape.rows, [&](int n) {
    const Vector weights = weight_row(matrix, index, n);
    for (size_t i = 0; i < inputs.size(); ++i) outputs[i][n] = dot(inputs[i], weights);
  });
  return outputs;
}

std::vector<Vector> multiply(const Matrix& matrix, int index, std::vector<Vector> inputs) {
  std::vector<Vector> outputs = raw_products(matrix, index, std::move(inputs));
  if (!matrix.shape.gated) return outputs;
  const int width = matrix.shape.section_rows();
  for (Vector& y : outputs) {
    for (int n = 0; n < width; ++n) y[n] = silu(y[n]) * y[width + n];
    y.resize(width);
  }
  return outputs;
}

}  // namespace plait::reference
