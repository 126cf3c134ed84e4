#include "backends/reference/matrix.h"
#include "backends/reference/ops.h"
#include "backends/reference/ranking.h"

namespace plait::reference {
namespace {

Vector expert(const ExpertBank& bank, int index, const Vector& x) {
  const Vector h = rounded_to_bf16(multiply(*bank.gate_up, index, {x})[0]);
  return rounded_to_bf16(multiply(*bank.down, index, {h})[0]);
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
    if (routing.shared) weights.push_back(sigmoid(logits.at(routing.experts)));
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
    Vector sum = read_row(args.residual, row);
    for (int slot = 0; slot < slots; ++slot) {
      const Vector y = slot < top_k ? expert(args.routed, args.ids.row<int32_t>(row)[slot], x)
                                    : expert(args.shared, 0, x);
      for (size_t i = 0; i < sum.size(); ++i) sum[i] += weights[slot] * y.at(i);
    }
    write_row(args.residual, row, sum);
  });
}

}  // namespace plait::reference
