// Work      Slots are sorted by expert, so that each expert's weights are read once. All experts'
//           first products then run together, and so do their second ones.
// Order     A product's row does not depend on its neighbours, and slots are added in order.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/matmul.h"
#include "backends/cpu/ops.h"

namespace plait::cpu {
namespace {

void route_row(const RouteArgs& args, int row, int32_t* order) {
  const Routing& routing = args.routing;
  const float* logits = args.logits.row<float>(row);
  const auto logit = [&](int id) { return std::isnan(logits[id]) ? -INFINITY : logits[id]; };
  std::iota(order, order + routing.experts, 0);
  std::partial_sort(order, order + routing.top_k, order + routing.experts, [&](int a, int b) {
    return logit(a) != logit(b) ? logit(a) > logit(b) : a < b;
  });
  std::copy_n(order, routing.top_k, args.ids.row<int32_t>(row));

  const float peak = logit(order[0]);  // May be infinite.
  const auto mass = [&](int id) { return logit(id) == peak ? 1 : std::exp(logit(id) - peak); };
  float total = 0;
  for (int i = 0; i < (routing.renormalize ? routing.top_k : routing.experts); ++i) {
    total += mass(routing.renormalize ? order[i] : i);
  }
  float* weights = args.weights.row<float>(row);
  for (int i = 0; i < routing.top_k; ++i) weights[i] = mass(order[i]) / total;
  if (routing.shared) weights[routing.top_k] = 1 / (1 + std::exp(-logits[routing.experts]));
}

// The working memory of a bank, with a row for each slot that it serves.
struct BankRows {
  BankRows() = default;
  BankRows(const Kernels& kernels, Scratch::Scope& scope, ExpertBank bank, int rows)
      : bank(bank),
        x(kernels, scope, rows, bank.gate_up->shape.cols, bank.gate_up->shape.format),
        inner(scope.take(rows, bank.down->shape.cols)),
        inner_tiles(kernels, scope, rows, inner.cols, bank.down->shape.format),
        y(scope.take(rows, bank.down->shape.rows)) {}

  ExpertBank bank;
  Tiles x;
  Tensor inner;
  Tiles inner_tiles;
  Tensor y;
};

// An expert that has slots, and the rows of its bank that they were given.
struct ActiveExpert {
  const BankRows* bank;
  int matrix;
  int first;
  int rows;
  const int32_t* sources;  // The input row of each, or null if they are all rows in order.
};

class Mixture {
 public:
  Mixture(const Context& context, Scratch::Scope& scope, const ExpertsArgs& args)
      : context_(context),
        args_(args),
        experts_(args.routed.gate_up->shape.count),
        top_k_(args.ids.cols),
        slots_(args.x.rows * top_k_),
        routed_(context.kernels, scope, args.routed, slots_),
        shared_(has_shared() ? BankRows(context.kernels, scope, args.shared, args.x.rows)
                             : BankRows()),
        cursors_(scope.take_array<int32_t>(experts_)),
        sources_(scope.take_array<int32_t>(slots_)),
        places_(scope.take_array<int32_t>(slots_)),
        active_(scope.take_array<ActiveExpert>(experts_ + 1)),
        matmuls_(scope.take_array<Matmul>(experts_ + 1)),
        sums_(context, scope, args.x.cols) {}

  void run() {
    sort_slots();
    multiply_all([&](const ActiveExpert& expert) {
      const BankRows& bank = *expert.bank;
      const Tiles x = bank.x.row_range(expert.first, expert.rows);
      for (int r = 0; r < expert.rows; ++r) {
        x.set_row(r, args_.x.row<uint16_t>(expert.sources != nullptr ? expert.sources[r] : r));
      }
      const Tensor out = bank.inner.row_range(expert.first, expert.rows);
      return Matmul{x, {.weight = bank.bank.gate_up, .out = out}, expert.matrix};
    });
    multiply_all([&](const ActiveExpert& expert) {
      const BankRows& bank = *expert.bank;
      const Tiles x = bank.inner_tiles.row_range(expert.first, expert.rows);
      for (int r = 0; r < expert.rows; ++r)
        x.set_row(r, bank.inner.row<uint16_t>(expert.first + r));
      const Tensor out = bank.y.row_range(expert.first, expert.rows);
      return Matmul{x, {.weight = bank.bank.down, .out = out}, expert.matrix};
    });
    context_.for_runs(args_.x.rows, kRowsPerTask, [&](int first, int end, int thread) {
      for (int row = first; row < end; ++row) combine(row, sums_[thread]);
    });
  }

 private:
  bool has_shared() const { return args_.shared.gate_up != nullptr; }
  int expert_of(int slot) const { return args_.ids.row<int32_t>(slot / top_k_)[slot % top_k_]; }

  void sort_slots() {
    if (has_shared()) active_[active_count_++] = {&shared_, 0, 0, args_.x.rows, nullptr};
    std::fill_n(cursors_, experts_, 0);
    for (int slot = 0; slot < slots_; ++slot) {
      PLAIT_CHECK(expert_of(slot) >= 0 && expert_of(slot) < experts_);
      ++cursors_[expert_of(slot)];
    }
    for (int expert = 0, first = 0; expert < experts_; ++expert) {
      const int rows = cursors_[expert];
      if (rows > 0) active_[active_count_++] = {&routed_, expert, first, rows, sources_ + first};
      cursors_[expert] = first;
      first += rows;
    }
    for (int slot = 0; slot < slots_; ++slot) {
      places_[slot] = cursors_[expert_of(slot)]++;
      sources_[places_[slot]] = slot / top_k_;
    }
  }

  template <typename Prepare>
  void multiply_all(const Prepare& prepare) const {
    context_.pool.run(active_count_,
                      [&](int i, int /*thread*/) { matmuls_[i] = prepare(active_[i]); });
    multiply(context_, std::span(matmuls_, active_count_));
  }

  void combine(int row, float* sum) const {
    const Kernels& kernels = context_.kernels;
    const int width = args_.x.cols;
    const float* weights = args_.weights.row<float>(row);
    std::fill_n(sum, width, 0.0F);
    for (int i = 0; i < top_k_; ++i) {
      kernels.add_bf16(sum, routed_.y.row<uint16_t>(places_[row * top_k_ + i]), weights[i], width);
    }
    if (has_shared()) kernels.add_bf16(sum, shared_.y.row<uint16_t>(row), weights[top_k_], width);
    kernels.add_bf16(sum, args_.residual.row<uint16_t>(row), 1, width);
    kernels.narrow(sum, width, 1, nullptr, args_.residual.row<uint16_t>(row));
  }

  const Context& context_;
  const ExpertsArgs& args_;
  int experts_;
  int top_k_;
  int slots_;  // The routed ones of all rows.
  BankRows routed_;
  BankRows shared_;
  int32_t* cursors_;  // [experts] For the counting sort.
  int32_t* sources_;  // [slots] The input row of each row of `routed_`.
  int32_t* places_;   // [slots] Each slot's row of `routed_`.
  ActiveExpert* active_;
  int active_count_ = 0;
  Matmul* matmuls_;
  PerThread<float> sums_;
};

}  // namespace

void route(const Context& context, const RouteArgs& args) {
  auto scope = context.scratch.scope();
  const PerThread<int32_t> order(context, scope, args.routing.experts);
  if (context.scratch.measuring()) return;
  context.for_runs(args.logits.rows, kRowsPerTask, [&](int first, int end, int thread) {
    for (int row = first; row < end; ++row) route_row(args, row, order[thread]);
  });
}

void experts(const Context& context, const ExpertsArgs& args) {
  auto scope = context.scratch.scope();
  Mixture mixture(context, scope, args);
  if (!context.scratch.measuring()) mixture.run();
}

}  // namespace plait::cpu
