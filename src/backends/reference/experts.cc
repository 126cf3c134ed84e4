#include <numbers>

#include "backends/reference/matrix.h"
#include "backends/reference/ops.h"
#include "backends/reference/ranking.h"

namespace plait::reference {
namespace {

Vector with_bias(const Matrix& matrix, const float* bias, int index, const Vector& x) {
  Vector y = raw_products(matrix, index, {x})[0];
  for (size_t n = 0; bias != nullptr && n < y.size(); ++n) y[n] += bias[index * y.size() + n];
  return y;
}

Vector activate(ExpertActivation activation, const Vector& y) {
  Vector h(activation == ExpertActivation::kSquaredReLU ? y.size() : y.size() / 2);
  for (size_t n = 0; n < h.size(); ++n) {
    if (activation == ExpertActivation::kSquaredReLU) {
      h[n] = y[n] > 0 ? y[n] * y[n] : 0;
    } else if (activation == ExpertActivation::kGELU) {
      h[n] = y[n] * std::erfc(-y[n] / std::numbers::sqrt2) / 2 * y[h.size() + n];
    } else {
      h[n] = silu(y[n]) * y[h.size() + n];
    }
  }
  return h;
}

Vector expert(const ExpertBank& bank, int index, const Vector& x) {
  PLAIT_CHECK(bank.gate_up->shape.gated == (bank.activation != ExpertActivation::kSquaredReLU));
  const Vector h = activate(bank.activation, with_bias(*bank.gate_up, bank.gate_up_bias, index, x));
  return rounded_to_bf16(with_bias(*bank.down, bank.down_bias, index, rounded_to_bf16(h)));
}

// The contract takes this product in FP32.
Vector weighted(Vector x, double weight) {
  for (double& value : x) value = static_cast<float>(value * weight);
  return rounded_to_bf16(std::move(x));
}

}  // namespace

void route(const RouteArgs& args) {
  const Routing& routing = args.routing;
  for (int row = 0; row < args.logits.rows; ++row) {
    const Vector logits = read_row(args.logits, row);
    const Ranking ranking(slice(logits, 0, routing.experts));
    const double total = ranking.exp_sum(routing.renormalize ? routing.top_k : routing.experts);
    Vector weights;
    for (int slot = 0; slot < routing.top_k; ++slot) {
      const int id = ranking.order()[slot];
      args.ids.row<int32_t>(row)[slot] = id;
      weights.push_back(std::exp(ranking.gap(id)) / total);
    }
    if (routing.shared)
      weights.push_back(routing.shared_share * sigmoid(logits.at(routing.experts)));
    write_row(args.weights, row, weights);
  }
}

void experts(const ExpertsArgs& args) {
  const int top_k = args.ids.cols;
  const int slots = args.weights.cols;
  PLAIT_CHECK(slots == top_k + (args.shared.gate_up != nullptr ? 1 : 0));
  for_each_index(args.x.rows, [&](int row) {
    const Vector x = read_row(args.x, row);
    const Vector weights = read_row(args.weights, row);
    Vector sum = args.accumulate ? read_row(args.residual, row) : Vector(x.size());
    for (int slot = 0; slot < slots; ++slot) {
      const int id = slot < top_k ? args.ids.row<int32_t>(row)[slot] : 0;
      if (slot < top_k && !args.routed.held().holds(id)) continue;
      const Vector input = args.weight_on_input ? weighted(x, weights[slot]) : x;
      const Vector y = slot < top_k ? expert(args.routed, id - args.routed.first, input)
                                    : expert(args.shared, 0, input);
      const double weight = args.weight_on_input ? 1 : weights[slot];
      for (size_t i = 0; i < sum.size(); ++i) sum[i] += weight * y.at(i);
    }
    write_row(args.residual, row, sum);
  });
}

}  // namespace plait::reference
