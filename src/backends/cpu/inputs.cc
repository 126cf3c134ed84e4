#include "backends/cpu/inputs.h"

#include <algorithm>

#include "backends/cpu/panels.h"

namespace plait::cpu {

InputForm::InputForm(const MatrixShape& shape)
    : format(shape.quantizes_input() ? shape.format : WeightFormat::kBF16),
      rule(shape.quantizes_input() ? shape.input : InputRule{}),
      cols(shape.cols),
      groups(format == WeightFormat::kBF16       ? 0
             : format == WeightFormat::kFP8Block ? ceil_div(cols, kScaleBlock)
                                                 : 1) {}

// Rows are whole cache lines, which also gives the quantisers their room to overrun.
QuantizedRows::QuantizedRows(const Kernels& kernels, Scratch::Scope& scope, int rows,
                             const MatrixShape& shape)
    : kernels_(&kernels),
      form_(shape),
      value_stride_(form_.groups > 0 ? round_up(form_.cols, 32) : 0),
      scale_stride_(round_up(form_.groups, 16)),
      values_(scope.take_array<uint16_t>(rows * value_stride_)),
      scales_(scope.take_array<float>(rows * scale_stride_)) {}

InputRow QuantizedRows::quantize(int index, const uint16_t* x) const {
  const auto kernel =
      form_.format == WeightFormat::kInt8Row ? kernels_->quantize_int8 : kernels_->quantize_e4m3;
  const int width = form_.format == WeightFormat::kFP8Block ? kScaleBlock : form_.cols;
  for (int group = 0, k = 0; group < form_.groups; ++group, k += width) {
    scales_[index * scale_stride_ + group] = kernel(
        x + k, std::min(width, form_.cols - k), form_.rule, values_ + index * value_stride_ + k);
  }
  return row(index, x);
}

InputRow QuantizedRows::row(int index, const uint16_t* x) const {
  if (form_.groups == 0) return {x};
  return {values_ + index * value_stride_, scales_ + index * scale_stride_};
}

ProductInput::ProductInput(const Context& context, Scratch::Scope& scope, int count,
                           const MatrixShape& shape)
    : rows(context.kernels, scope, context.pool.threads(), shape),
      tiles(kernel_for(context.kernels, shape), scope, count, shape.cols, rows.form().groups) {}

}  // namespace plait::cpu
