// Routing, and the products of experts. Contract: ops/experts.h.
//
// Each slot has its own row of inner values and of results, so where the sort puts it changes no
// bit. A shared expert that is shaped like the routed ones runs in their launches.
#include "backends/xpu/sycl/kernels.h"
#include "backends/xpu/sycl/products/product.h"
#include "backends/xpu/sycl/sampling/order.h"

namespace plait::xpu {
namespace {

constexpr int kMostExperts = 1024;

int widest(const ExpertBank& bank) {
  return std::max(bank.gate_up->shape.cols, bank.down->shape.cols);
}

Tiling tiling_of(const Choices& choices, int cols) {
  const int experts = choices.held.count;
  if (experts > kMostExperts) {
    throw ConfigError(
        str("--device xpu runs up to {} experts on a card, and the model has {}. "
            "Split them with --tensor-parallel-size and --enable-expert-parallel.",
            kMostExperts, experts));
  }
  const int slots = choices.ids.rows * choices.slots;
  // So few slots seldom meet the same expert, and sorting them would only cost a launch.
  const bool few = choices.ids.rows == 1 || 4 * slots <= experts;
  if (few && cols <= kMostLoneCols) return {Height::kLone, slots, slots, choices};
  const Height height = slots <= 16 * experts ? Height::kNarrow : Height::kWide;
  return {height, slots, std::min(slots, slots / static_cast<int>(height) + experts + 1), choices};
}

// One work-group counts each expert's slots, gives it a range of the order and some tiles, and then
// fills the ranges.
Tiling sort_slots(Queue& queue, Scratch::Scope& scope, const Tiling& tiling) {
  if (tiling.height == Height::kLone) return tiling;
  auto* tiles = scope.take_array<Tile>(tiling.rows);
  auto* order = scope.take_array<int32_t>(tiling.rows);
  queue.launch({}, kMostSubGroups, [=](Thread thread) {
    auto& places = thread.local<std::array<int32_t, kMostExperts + 1>>();
    const int matrices = tiling.choices.held.count + 1;
    const int height = static_cast<int>(tiling.height);
    const auto for_each_slot = [&](const auto& body) {
      thread.barrier();
      for (int slot = thread.index(); slot < tiling.rows; slot += thread.count()) {
        const int matrix = tiling.choices.matrix(slot);
        if (matrix != Choices::kNone) body(slot, LocalAtomic<int32_t>(places[matrix])++);
      }
      thread.barrier();
    };
    for (int i = thread.index(); i < matrices; i += thread.count()) places[i] = 0;
    for_each_slot([](int, int) {});
    int all_slots = 0;
    int all_tiles = 0;
    for (int base = 0; base < matrices; base += thread.count()) {
      const int matrix = base + thread.index();
      const int count = matrix < matrices ? places[matrix] : 0;
      const int first = thread.scan(count, all_slots);
      Tile* own = tiles + thread.scan(ceil_div(count, height), all_tiles);
      if (count > 0) places[matrix] = first;
      for (int done = 0; done < count; done += height)
        *own++ = {matrix, first + done, std::min(height, count - done)};
    }
    for (int i = all_tiles + thread.index(); i < tiling.tiles; i += thread.count()) tiles[i] = {};
    for_each_slot([&](int slot, int place) { order[place] = slot; });
  });
  return {tiling.height, tiling.rows, tiling.tiles, tiling.choices, tiles, order};
}

bool alike(const MatrixShape& a, const MatrixShape& b) {
  return a.format == b.format && a.e5m2 == b.e5m2 && a.input == b.input && a.rows == b.rows &&
         a.cols == b.cols;
}

bool runs_with(const ExpertBank& shared, const ExpertBank& routed) {
  return shared.gate_up != nullptr && shared.activation == routed.activation &&
         alike(shared.gate_up->shape, routed.gate_up->shape) &&
         alike(shared.down->shape, routed.down->shape);
}

// Both products, from x to y. `shared` may be null.
void run_bank(Queue& queue, const Input& x, const Tiling& tiling, const ExpertBank& bank,
              const ExpertBank& shared, Tensor y) {
  const auto bank_of = [](const Matrix* matrix, const float* bias) {
    return matrix != nullptr ? Bank{Panels(*matrix), bias} : Bank();
  };
  auto scope = queue.scratch().scope();
  const Tensor inner = scope.take(y.rows, bank.down->shape.cols);
  multiply(queue, {.shape = bank.gate_up->shape,
                   .bank = bank_of(bank.gate_up, bank.gate_up_bias),
                   .shared = bank_of(shared.gate_up, shared.gate_up_bias),
                   .input = x,
                   .outputs_per_input = y.rows / x.source.rows(),
                   .tiling = tiling,
                   .activation = bank.activation,
                   .out = inner});
  Inputs inputs(queue, {inner});
  multiply(queue, {.shape = bank.down->shape,
                   .bank = bank_of(bank.down, bank.down_bias),
                   .shared = bank_of(shared.down, shared.down_bias),
                   .input = inputs.of(bank.down->shape, tiling.height),
                   .tiling = tiling,
                   .out = y});
}

// `y` has a row for each of the choices, and `apart` one for each row's shared slot if they lack
// it.
void sum_slots(Queue& queue, const ExpertsArgs& args, const Choices& choices, Tensor y,
               Tensor apart) {
  const Tensor weights = args.weights;
  const Tensor residual = args.residual;
  const bool weighted = !args.weight_on_input;
  const bool accumulate = args.accumulate;
  queue.for_each(residual.rows, residual.cols, [=](int row, int col) {
    float sum = 0;
    for (int i = 0; i < weights.cols; ++i) {
      const int slot = row * choices.slots + i;
      if (i < choices.slots && choices.matrix(slot) == Choices::kNone) continue;
      const uint16_t* result = i < choices.slots ? y.row<uint16_t>(slot) : apart.row<uint16_t>(row);
      sum = sycl::fma(weighted ? weights.row<float>(row)[i] : 1, bf16_to_float(result[col]), sum);
    }
    uint16_t& out = residual.row<uint16_t>(row)[col];
    out = float_to_bf16(accumulate ? bf16_to_float(out) + sum : sum);
  });
}

// `inputs` are those of args.x.
void run_experts(Queue& queue, const ExpertsArgs& args, Inputs& inputs) {
  const bool together = runs_with(args.shared, args.routed);
  const bool apart = args.shared.gate_up != nullptr && !together;
  const Choices choices{args.ids, args.routed.held(), args.ids.cols + (together ? 1 : 0)};
  const int rows = args.x.rows;
  const Tiling routed = tiling_of(choices, widest(args.routed));
  const Tiling shared = apart ? Tiling::dense(rows, widest(args.shared)) : Tiling();
  const bool plain = !args.weight_on_input;
  const Input routed_x = plain ? inputs.of(args.routed.gate_up->shape, routed.height) : Input();
  const Input shared_x =
      plain && apart ? inputs.of(args.shared.gate_up->shape, shared.height) : Input();

  auto scope = queue.scratch().scope();
  const Tensor y = scope.take(routed.rows, args.x.cols);
  const Tensor shared_y = scope.take(shared.rows, args.x.cols);
  const Tiling sorted = sort_slots(queue, scope, routed);
  {
    Inputs weighted(queue, {.x = args.x, .factors = args.weights.col_range(0, choices.slots)});
    run_bank(queue, plain ? routed_x : weighted.of(args.routed.gate_up->shape, routed.height),
             sorted, args.routed, together ? args.shared : ExpertBank(), y);
  }
  if (apart) {
    Inputs weighted(queue, {.x = args.x, .factors = args.weights.col_range(choices.slots, 1)});
    run_bank(queue, plain ? shared_x : weighted.of(args.shared.gate_up->shape, shared.height),
             shared, args.shared, {}, shared_y);
  }
  sum_slots(queue, args, choices, y, shared_y);
}

}  // namespace

// A sub-group for each row finds one expert after another. Lane i % 16 keeps slot i.
void route(Queue& queue, const RouteArgs& args) {
  queue.for_each_sub_group(1, args.logits.rows, [=](Thread thread, int, int row) {
    const Routing& routing = args.routing;
    const float* logits = args.logits.row<float>(row);
    float* weights = args.weights.row<float>(row);
    Rank last = kBeforeAll;
    float best = 0;
    float total = 0;
    for (int slot = 0; slot < routing.top_k; ++slot) {
      Rank next = kAfterAll;
      for (int id = thread.lane(); id < routing.experts; id += kLanes) {
        const Rank rank = rank_of(logits[id], id);
        if (rank < last) next = std::max(next, rank);
      }
      last = thread.max_lanes(next);
      if (slot == 0) best = logit_of(last);
      const float mass = sycl::exp(gap(logit_of(last), best));
      total += mass;
      if (slot % kLanes != thread.lane()) continue;
      args.ids.row<int32_t>(row)[slot] = id_of(last);
      weights[slot] = mass;
    }
    if (!routing.renormalize) {
      total = 0;
      for (int id = thread.lane(); id < routing.experts; id += kLanes)
        total += sycl::exp(gap(or_lowest(logits[id]), best));
      total = thread.sum_lanes(total);
    }
    for (int slot = thread.lane(); slot < routing.top_k; slot += kLanes) weights[slot] /= total;
    if (routing.shared && thread.lane() == 0)
      weights[routing.top_k] = routing.shared_share * sigmoid(logits[routing.experts]);
  });
}

void experts(Queue& queue, const ExpertsArgs& args) {
  if (args.x.rows == 0) return;
  Inputs inputs(queue, {args.x});
  run_experts(queue, args, inputs);
}

void moe(Queue& queue, const MoeArgs& args) {
  const int rows = args.x.rows;
  if (rows == 0) return;
  auto scope = queue.scratch().scope();
  const Tensor logits = scope.take(rows, args.routing.logits(), DType::kF32);
  const Tensor weights = scope.take(rows, args.routing.slots(), DType::kF32);
  Inputs inputs(queue, {args.x, args.norm});
  // First, since the router's input comes with it.
  inputs.of(args.routed.gate_up->shape, Tiling::dense(rows, args.x.cols).height);
  project(queue, inputs, {.weight = args.router, .out = logits});
  route(queue, {logits, args.routing, args.ids, weights});
  run_experts(queue,
              {.x = args.x,
               .ids = args.ids,
               .weights = weights,
               .routed = args.routed,
               .shared = args.shared,
               .residual = args.part.empty() ? args.x : args.part,
               .accumulate = args.part.empty()},
              inputs);
}

}  // namespace plait::xpu
