// Activations, quantised as a matrix's rule says.
#pragma once

#include <cstdint>

#include "backends/cpu/tiles.h"

namespace plait::cpu {

// What a matrix wants done to its input. Matrices with equal forms can share the result.
struct InputForm {
  explicit InputForm(const MatrixShape& shape);

  bool operator==(const InputForm&) const = default;

  WeightFormat format;  // kBF16 if nothing.
  InputRule rule;
  int cols;
  int groups;  // That have a scale each.
};

// Room for some rows in one form. It takes none if the form is BF16.
class QuantizedRows {
 public:
  QuantizedRows(const Kernels& kernels, Scratch::Scope& scope, int rows, const MatrixShape& shape);

  const InputForm& form() const { return form_; }
  InputRow quantize(int index, const uint16_t* x) const;
  // What quantize(index, x) returned.
  InputRow row(int index, const uint16_t* x) const;

 private:
  const Kernels* kernels_;
  InputForm form_;
  int64_t value_stride_;
  int64_t scale_stride_;
  uint16_t* values_;
  float* scales_;
};

// A matrix's tiles, and a row for each thread to quantise in on the way there.
struct ProductInput {
  ProductInput(const Context& context, Scratch::Scope& scope, int count, const MatrixShape& shape);

  void set_row(int row, const uint16_t* x, int thread) const {
    tiles.set_row(row, rows.quantize(thread, x));
  }

  QuantizedRows rows;
  Tiles tiles;
};

}  // namespace plait::cpu
