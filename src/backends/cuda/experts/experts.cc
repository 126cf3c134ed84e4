// The ops of ops/experts.h: list each expert's rows, run two products over the lists, and combine.
#include <array>

#include "backends/cuda/experts/dispatch.h"
#include "backends/cuda/experts/narrow.h"
#include "backends/cuda/experts/variants.h"
#include "backends/cuda/kernels.h"
#include "backends/cuda/matmul/gated.h"
#include "backends/cuda/matmul/narrow.h"
#include "backends/cuda/matmul/prepare.h"
#include "base/format.h"

namespace plait::cuda {
namespace {

constexpr int kMaxSlots = 32;

void require_supported(const Routing& routing) {
  if (routing.experts <= kMaxExperts && routing.slots() <= kMaxSlots) return;
  throw ConfigError(
      str("The CUDA kernels take up to {} experts and {} for a token, and this model has {} and "
          "{}. Pass --device cpu.",
          kMaxExperts, kMaxSlots, routing.experts, routing.slots()));
}

ExpertLists take_lists(Scratch::Scope& scope, int experts, int rows) {
  return {.counts = scope.take_array<int32_t>((experts + 1) * kCounterStride),
          .rows = scope.take_array<int32_t>(int64_t{experts + 1} * rows),
          .capacity = rows,
          .experts = experts};
}

std::span<int32_t> counts_of(const ExpertLists& lists) {
  return {lists.counts, static_cast<size_t>((lists.experts + 1) * kCounterStride)};
}

// The same weights as matrices that are not gated: each one's gate rows, padded, then its up rows.
PackedMatrix as_plain_rows(const Matrix& matrix) {
  PackedMatrix packed = PackedMatrix::of(matrix);
  packed.rows = packed.padded_rows *= packed.sections_per_matrix();
  packed.gated = false;
  return packed;
}

// Runs one bank that is not plain. `product` has its input and its lists.
void run_variant(Queue& queue, Product product, const ExpertBank& bank, const Tensor& ids,
                 const Tensor& y) {
  auto scope = queue.scratch().scope();
  const auto run = [&](const Matrix& weight, const float* bias,
                       std::optional<ExpertActivation> activation, const Tensor& out) {
    product.weight = product.shared = as_plain_rows(weight);
    const Tensor sums = scope.take(y.rows, product.weight.rows, DType::kF32);
    product.out = Output::of(sums);
    multiply(queue, product, choose_tile(queue, product));
    finish_slots(queue, {sums, ids, product.first_expert > 0, bias, activation, out, bank.held()});
  };
  const Tensor inner = scope.take(y.rows, bank.down->shape.cols);
  run(*bank.gate_up, bank.gate_up_bias, bank.activation, inner);
  product.x = prepare(queue, scope, Rows::of(inner), std::array{bank.down}).for_weight(*bank.down);
  product.outputs_per_input = 1;
  run(*bank.down, bank.down_bias, std::nullopt, y);
}

bool run_together(const ExpertBank& routed, const ExpertBank& shared) {
  return is_plain(routed) && is_plain(shared) && shared_is_like_routed(routed, shared) &&
         routed.gate_up->shape.input == shared.gate_up->shape.input &&
         routed.down->shape.input == shared.down->shape.input;
}

// `args.x` has been prepared as `x`, with a row for each slot if weighted, and its slots are
// listed.
void run_experts(Queue& queue, const ExpertsArgs& args, const Prepared& x,
                 const ExpertLists& lists) {
  const int slots = args.weights.cols;
  auto scope = queue.scratch().scope();
  const Tensor y = scope.take(args.x.rows * slots, args.x.cols);

  const auto run = [&](const ExpertBank& routed, const ExpertBank& shared, int first, int count) {
    auto inner_scope = queue.scratch().scope();
    Product product{.weight = PackedMatrix::of(*routed.gate_up),
                    .x = x.for_weight(*routed.gate_up),
                    .rows = y.rows,
                    .lists = lists,
                    .first_expert = first,
                    .expert_count = count,
                    .shared = PackedMatrix::of(*shared.gate_up),
                    .outputs_per_input = args.weight_on_input ? 1 : slots};
    if (!is_plain(routed)) return run_variant(queue, product, routed, args.ids, y);
    product.counter = lists.spare_zeros(first);
    product.x = multiply_gated(queue, inner_scope, product, *routed.down);
    product.weight = PackedMatrix::of(*routed.down);
    product.shared = PackedMatrix::of(*shared.down);
    product.out = Output::of(y);
    product.outputs_per_input = 1;
    product.lists_settled = true;
    product.counter = lists.spare_zeros(first) + 1;
    multiply(queue, product, choose_tile(queue, product));
  };
  if (args.shared.gate_up == nullptr) {
    run(args.routed, args.routed, 0, lists.experts);
  } else if (run_together(args.routed, args.shared)) {
    run(args.routed, args.shared, 0, lists.experts + 1);
  } else {
    run(args.routed, args.routed, 0, lists.experts);
    run(args.shared, args.shared, lists.experts, 1);
  }
  add_slots(queue, y, args);
}

}  // namespace

void route(Queue& queue, const RouteArgs& args) {
  require_supported(args.routing);
  dispatch(queue, args, {});
}

void experts(Queue& queue, const ExpertsArgs& args) {
  const Routing routing{.experts = args.routed.gate_up->shape.count,
                        .top_k = args.ids.cols,
                        .shared = args.shared.gate_up != nullptr};
  require_supported(routing);
  auto scope = queue.scratch().scope();
  const ExpertLists lists = take_lists(scope, routing.experts, args.x.rows);
  Tensor input = args.x;
  if (args.weight_on_input) {
    input = scope.take(args.x.rows * routing.slots(), args.x.cols);
    weight_inputs(queue, args.x, args.weights, input);
  }
  const Prepared x =
      prepare(queue, scope, Rows::of(input), std::array{args.routed.gate_up, args.shared.gate_up},
              counts_of(lists));
  dispatch(queue, {.routing = routing, .ids = args.ids}, lists, args.routed.first);
  run_experts(queue, args, x, lists);
}

void moe(Queue& queue, const MoeArgs& args) {
  require_supported(args.routing);
  if (moe_narrow(queue, args)) return;

  const int rows = args.x.rows;
  Rows input = Rows::of(args.x, args.norm);
  auto scope = queue.scratch().scope();
  const ExpertLists lists = take_lists(scope, args.routed.held().count, rows);
  // The router's padding rows are computed too, so that its results are stored eight at a time.
  const Tensor logits = scope.take(rows, round_up(args.routing.logits(), 8), DType::kF32);
  const Projection projection{.weight = args.router, .out = logits};
  const bool routed = multiply_narrow(queue, input, {&projection, 1}, {.holds_next = true});
  input.settled = routed;
  const Prepared x =
      prepare(queue, scope, input,
              std::array{routed ? nullptr : args.router, args.routed.gate_up, args.shared.gate_up},
              counts_of(lists));
  if (!routed) {
    const Product router{.weight = PackedMatrix::of(*args.router),
                         .x = x.bf16,
                         .rows = rows,
                         .out = Output::of(logits)};
    multiply(queue, router, choose_tile(queue, router));
  }

  const Tensor weights = scope.take(rows, args.routing.slots(), DType::kF32);
  dispatch(queue, {.logits = logits, .routing = args.routing, .ids = args.ids, .weights = weights},
           lists, args.routed.first);
  run_experts(queue,
              {.x = args.x,
               .ids = args.ids,
               .weights = weights,
               .routed = args.routed,
               .shared = args.shared,
               .residual = args.part.empty() ? args.x : args.part,
               .accumulate = args.part.empty()},
              x, lists);
}

}  // namespace plait::cuda
