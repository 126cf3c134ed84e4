// Work      Slots are sorted by expert, so that each expert's weights are read once. All experts'
//           first products then run together, and so do their second ones.
// Order     A product's row does not depend on its neighbours, and slots are added in order.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "backends/cpu/inputs.h"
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
  if (routing.shared)
    weights[routing.top_k] = routing.shared_share / (1 + std::exp(-logits[routing.experts]));
}

Finish finish_of(ExpertActivation activation) {
  if (activation == ExpertActivation::kSquaredReLU) return Finish::kSquaredReLU;
  return activation == ExpertActivation::kGELU ? Finish::kGELU : Finish::kSiLU;
}

// The working memory of a bank, with a row for each slot that it serves.
struct BankRows {
  BankRows(const Context& context, Scratch::Scope& scope, ExpertBank bank, int rows)
      : bank(bank),
        x(context, scope, rows, bank.gate_up->shape),
        inner(scope.take(rows, bank.down->shape.cols)),
        inner_input(context, scope, rows, bank.down->shape),
        y(scope.take(rows, bank.down->shape.rows)) {}

  // The two products of expert `matrix`, which was given these rows.
  Matmul first(int matrix, int row, int rows) const {
    return {x.tiles.row_range(row, rows),
            {bank.gate_up, bank.gate_up_bias, inner.row_range(row, rows)},
            finish_of(bank.activation),
            matrix};
  }
  Matmul second(int matrix, int row, int rows) const {
    return {inner_input.tiles.row_range(row, rows),
            {bank.down, bank.down_bias, y.row_range(row, rows)},
            Finish::kStore,
            matrix};
  }

  ExpertBank bank;
  ProductInput x;
  Tensor inner;
  ProductInput inner_input;
  Tensor y;
};

// One row of one expert's products.
struct Visit {
  int row;     // Of the op.
  int slot;    // Within that row.
  int expert;  // Among the active ones.
  int index;   // Among that expert's rows.
};

class Mixture {
 public:
  Mixture(const Context& context, Scratch::Scope& scope, const ExpertsArgs& args)
      : context_(context),
        args_(args),
        experts_(args.routed.gate_up->shape.count),
        top_k_(args.ids.cols),
        slots_(args.x.rows * top_k_),
        routed_(context, scope, args.routed, slots_),
        quantized_(context.kernels, scope, args.x.rows, args.routed.gate_up->shape),
        cursors_(scope.take_array<int32_t>(experts_)),
        places_(scope.take_array<int32_t>(slots_)),
        visits_(scope.take_array<Visit>(slots_ + args.x.rows)),
        firsts_(scope.take_array<Matmul>(experts_ + 1)),
        seconds_(scope.take_array<Matmul>(experts_ + 1)),
        floats_(context, scope, args.x.cols),
        weighted_(context, scope, args.x.cols) {
    if (args.shared.gate_up != nullptr) shared_.emplace(context, scope, args.shared, args.x.rows);
  }

  void run() {
    sort_slots();
    if (!args_.weight_on_input && args_.routed.gate_up->shape.quantizes_input()) {
      context_.for_runs(args_.x.rows, kRowsPerTask, [&](int first, int end, int /*thread*/) {
        for (int r = first; r < end; ++r) quantized_.quantize(r, args_.x.row<uint16_t>(r));
      });
    }
    for_visits([&](const Visit& visit, int thread) {
      firsts_[visit.expert].x.set_row(visit.index, input_of(visit, thread));
    });
    multiply(context_, std::span(firsts_, active_));
    for_visits([&](const Visit& visit, int thread) {
      const uint16_t* inner = firsts_[visit.expert].projection.out.row<uint16_t>(visit.index);
      seconds_[visit.expert].x.set_row(visit.index,
                                       bank_of(visit).inner_input.rows.quantize(thread, inner));
    });
    multiply(context_, std::span(seconds_, active_));
    context_.for_runs(args_.x.rows, rows_per_task(args_.x.rows),
                      [&](int first, int end, int thread) {
                        for (int row = first; row < end; ++row) combine(row, floats_[thread]);
                      });
  }

 private:
  // Within the bank.
  int expert_of(int slot) const {
    return args_.ids.row<int32_t>(slot / top_k_)[slot % top_k_] - args_.routed.first;
  }
  bool holds(int slot) const { return expert_of(slot) >= 0 && expert_of(slot) < experts_; }
  const BankRows& bank_of(const Visit& visit) const {
    return visit.slot < top_k_ ? routed_ : *shared_;
  }
  int rows_per_task(int rows) const {
    return std::min(ceil_div(rows, context_.pool.threads()), kRowsPerTask);
  }

  // Returns the expert's number among the active ones.
  int activate(const BankRows& bank, int matrix, int first, int rows) {
    firsts_[active_] = bank.first(matrix, first, rows);
    seconds_[active_] = bank.second(matrix, first, rows);
    return active_++;
  }

  void sort_slots() {
    std::fill_n(cursors_, experts_, 0);
    for (int slot = 0; slot < slots_; ++slot) {
      if (holds(slot)) ++cursors_[expert_of(slot)], ++visit_count_;
    }
    if (shared_) {
      const int expert = activate(*shared_, 0, 0, args_.x.rows);
      for (int r = 0; r < args_.x.rows; ++r) visits_[visit_count_++] = {r, top_k_, expert, r};
    }
    for (int matrix = 0, first = 0; matrix < experts_; ++matrix) {
      const int rows = std::exchange(cursors_[matrix], first);
      if (rows == 0) continue;
      const int expert = activate(routed_, matrix, first, rows);
      for (int r = 0; r < rows; ++r) visits_[first++] = {.expert = expert, .index = r};
    }
    for (int slot = 0; slot < slots_; ++slot) {
      if (!holds(slot)) continue;
      places_[slot] = cursors_[expert_of(slot)]++;
      visits_[places_[slot]].row = slot / top_k_;
      visits_[places_[slot]].slot = slot % top_k_;
    }
  }

  template <typename Work>
  void for_visits(const Work& work) const {
    if (visit_count_ == 0) return;
    context_.for_runs(visit_count_, rows_per_task(visit_count_),
                      [&](int first, int end, int thread) {
                        for (int i = first; i < end; ++i) work(visits_[i], thread);
                      });
  }

  InputRow input_of(const Visit& visit, int thread) const {
    const uint16_t* x = args_.x.row<uint16_t>(visit.row);
    const QuantizedRows& own = bank_of(visit).x.rows;
    if (!args_.weight_on_input) {
      return own.form() == quantized_.form() ? quantized_.row(visit.row, x)
                                             : own.quantize(thread, x);
    }
    context_.kernels.widen(x, args_.x.cols, floats_[thread]);
    context_.kernels.narrow(floats_[thread], args_.x.cols,
                            args_.weights.row<float>(visit.row)[visit.slot], nullptr,
                            weighted_[thread]);
    return own.quantize(thread, weighted_[thread]);
  }

  void combine(int row, float* sum) const {
    const Kernels& kernels = context_.kernels;
    const int width = args_.x.cols;
    const auto weight = [&](int slot) {
      return args_.weight_on_input ? 1 : args_.weights.row<float>(row)[slot];
    };
    std::fill_n(sum, width, 0.0F);
    for (int i = 0; i < top_k_; ++i) {
      if (!holds(row * top_k_ + i)) continue;
      kernels.add_bf16(sum, routed_.y.row<uint16_t>(places_[row * top_k_ + i]), weight(i), width);
    }
    if (shared_) kernels.add_bf16(sum, shared_->y.row<uint16_t>(row), weight(top_k_), width);
    if (args_.accumulate) kernels.add_bf16(sum, args_.residual.row<uint16_t>(row), 1, width);
    kernels.narrow(sum, width, 1, nullptr, args_.residual.row<uint16_t>(row));
  }

  const Context& context_;
  const ExpertsArgs& args_;
  int experts_;
  int top_k_;
  int slots_;  // The routed ones of all rows.
  BankRows routed_;
  std::optional<BankRows> shared_;
  QuantizedRows quantized_;  // Each row of x, once for all its slots.
  int32_t* cursors_;         // [experts] For the counting sort.
  int32_t* places_;          // [slots] Each slot's row of `routed_`.
  Visit* visits_;            // For each row of `routed_`, then of `shared_`.
  Matmul* firsts_;           // For each expert that has slots.
  Matmul* seconds_;
  int active_ = 0;
  int visit_count_ = 0;
  PerThread<float> floats_;
  PerThread<uint16_t> weighted_;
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
