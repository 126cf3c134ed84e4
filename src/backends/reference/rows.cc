// The ops that treat each row by itself, apart from experts and sampling.
#include "backends/reference/matrix.h"
#include "backends/reference/ops.h"

namespace plait::reference {

void embed(const EmbedArgs& args) {
  for (int row = 0; row < args.out.rows; ++row) {
    const int token = args.batch->rows[row].token - args.first_token;
    const bool held = token >= 0 && token < args.table->shape.rows;
    write_row(args.out, row, held ? weight_row(*args.table, 0, token) : Vector(args.out.cols));
  }
}

void gather_rows(const GatherRowsArgs& args) {
  for (int row = 0; row < args.out.rows; ++row) {
    write_row(args.out, row, read_row(args.x, args.rows != nullptr ? args.rows[row] : row));
  }
}

void rms_norm(const RmsNormArgs& args) {
  for (int row = 0; row < args.x.rows; ++row) {
    write_row(args.out, row, normalized(read_row(args.x, row), args.norm));
  }
}

void linear(const LinearArgs& args) {
  const auto& [weight, bias, out] = args.projection;
  PLAIT_CHECK(weight->shape.count == 1 && out.rows == args.x.rows);
  PLAIT_CHECK(!weight->shape.gated || (bias == nullptr && !args.accumulate));
  std::vector<Vector> inputs(args.x.rows);
  for (int row = 0; row < args.x.rows; ++row) inputs[row] = read_row(args.x, row);
  std::vector<Vector> outputs = multiply(*weight, 0, std::move(inputs));
  for (int row = 0; row < out.rows; ++row) {
    Vector& y = outputs[row];
    PLAIT_CHECK(out.cols == std::ssize(y));
    const Vector before = args.accumulate ? read_row(out, row) : Vector(out.cols);
    for (int n = 0; n < out.cols; ++n) y[n] += before[n] + (bias != nullptr ? bias[n] : 0);
    write_row(out, row, y);
  }
}

}  // namespace plait::reference
