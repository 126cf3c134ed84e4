#include "backends/reference/matrix.h"

#include <algorithm>
#include <memory>

#include "ops/linear.h"

namespace plait::reference {
namespace {

// What Matrix::elements points to.
struct Weights {
  std::optional<DummyWeights> dummy;
  std::vector<uint16_t> elements;  // As BF16, which holds every E4M3 value too.
  std::vector<float> scales;       // For each row, one for each group of kScaleBlock columns.
};

void append(Weights& weights, const MatrixShape& shape, const MatrixPart& part) {
  const bool fp8 = shape.format == WeightFormat::kFP8Block;
  PLAIT_CHECK(fp8 == (part.dtype == DType::kF8E4M3));
  for (size_t i = 0; i < size_t{1} * part.rows * shape.cols; ++i) {
    weights.elements.push_back(float_to_bf16(load_as_float(part.data, part.dtype, i)));
  }
  if (!fp8) return;
  const int groups = ceil_div(shape.cols, kScaleBlock);
  for (int row = 0; row < part.rows; ++row) {
    for (int group = 0; group < groups; ++group) {
      weights.scales.push_back(
          load_as_float(part.scales, part.scale_dtype, row / kScaleBlock * groups + group));
    }
  }
}

double dummy_weight(const DummyWeights& dummy, WeightFormat format, uint64_t index) {
  const float unit = dummy_unit(dummy.seed, index);
  if (format == WeightFormat::kBF16) return round_to_bf16(unit * dummy.limit);
  return double{e4m3_to_float(float_to_e4m3(unit * kE4M3Max))} * (dummy.limit / kE4M3Max);
}

// a_j · x̂[k]: what an FP8 product sees of its input. The contract does this step in FP32.
void quantize(std::span<double> x) {
  for (size_t first = 0; first < x.size(); first += kScaleBlock) {
    const auto group = x.subspan(first, std::min<size_t>(kScaleBlock, x.size() - first));
    float range = kMinActivationRange;
    for (const double value : group) range = std::max(range, std::fabs(static_cast<float>(value)));
    const float scale = range / kE4M3Max;
    for (double& value : group) {
      value = double{scale} * e4m3_to_float(float_to_e4m3(static_cast<float>(value) * (1 / scale)));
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
  const int groups = ceil_div(shape.cols, kScaleBlock);
  Vector values(shape.cols);
  for (int col = 0; col < shape.cols; ++col) {
    const size_t element = flat_row * shape.cols + col;
    if (weights.dummy) {
      values[col] = dummy_weight(*weights.dummy, shape.format, element);
    } else {
      values[col] = bf16_to_float(weights.elements[element]);
      if (shape.format == WeightFormat::kFP8Block) {
        values[col] *= weights.scales[flat_row * groups + col / kScaleBlock];
      }
    }
  }
  return values;
}

std::vector<Vector> multiply(const Matrix& matrix, int index, std::vector<Vector> inputs) {
  if (inputs.empty()) return {};
  const MatrixShape& shape = matrix.shape;
  if (shape.format == WeightFormat::kFP8Block) {
    for (Vector& x : inputs) quantize(x);
  }
  const int width = shape.section_rows();
  std::vector<Vector> outputs(inputs.size(), Vector(width));
  for_each_index(width, [&](int n) {
    const Vector weights = weight_row(matrix, index, n);
    const Vector up = shape.gated ? weight_row(matrix, index, width + n) : Vector();
    for (size_t i = 0; i < inputs.size(); ++i) {
      const double y = dot(inputs[i], weights);
      outputs[i][n] = shape.gated ? silu(y) * dot(inputs[i], up) : y;
    }
  });
  return outputs;
}

}  // namespace plait::reference
