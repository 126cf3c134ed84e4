// The ops of ops/microscaled.h. Slots are sorted by expert, so that each expert is read once.
#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

#include "ops/host/rows.h"
#include "ops/host_backend.h"

namespace plait {
namespace {

using namespace host;

// `scores` has room for twice the experts.
void route_row(const MxExpertsArgs& args, int row, float* scores, float* weights) {
  const int experts = args.logits.cols;
  const int top_k = args.ids.cols;
  float* merits = scores + experts;
  for (int e = 0; e < experts; ++e) {
    const float logit = args.logits.row<float>(row)[e];
    scores[e] = std::sqrt(logit > 20 ? logit : std::log1p(std::exp(logit)));
    merits[e] =
        std::isnan(scores[e]) ? std::numeric_limits<float>::lowest() : scores[e] + args.bias[e];
  }
  float total = 0;
  for (int slot = 0; slot < top_k; ++slot) {
    const auto best = static_cast<int>(std::max_element(merits, merits + experts) - merits);
    merits[best] = -INFINITY;
    args.ids.row<int32_t>(row)[slot] = best;
    total += weights[slot] = scores[best];
  }
  for (float& weight : Floats(weights, top_k)) {
    weight = args.scale * (top_k > 1 ? weight / (total + 1e-20F) : weight);
  }
}

}  // namespace

void HostBackend::mx_norm(const MxNormArgs& args) {
  for_each(pool(), scratch(), args.x.rows, args.x.cols, [&](int row, float* memory) {
    const Floats x = read_row(args.x, row, memory);
    normalize(x, args.norm);
    write_row(args.out, row, x, f8_if(args.rounds));
  });
}

void HostBackend::mx_linear(const MxLinearArgs& args) {
  const MatrixShape& shape = args.weight->shape;
  PLAIT_CHECK(shape.microscaled && args.x.cols == shape.count * shape.cols);
  auto scope = scratch().scope();
  const std::span pieces(scope.take_array<Piece>(shape.count), shape.count);
  for (int i = 0; i < shape.count && !scratch().measuring(); ++i) {
    pieces[i] = {i, args.x.col_range(i * shape.cols, shape.cols),
                 args.out.col_range(i * shape.rows, shape.rows)};
  }
  multiply(*args.weight, pieces, shape.count * args.x.rows);
  if (!args.rounds) return;
  for_each(pool(), scratch(), args.out.rows, args.out.cols, [&](int row, float* memory) {
    write_row(args.out, row, read_row(args.out, row, memory), Rounding::kF8);
  });
}

// Expert e takes the rows up to ends[e], each with its weight, or as the shared one.
void HostBackend::run_bank(const MxExpertsArgs& args, const ExpertBank& bank, Tensor x,
                           std::span<const int32_t> ends, const float* weights, Tensor y) {
  const int width = bank.down->shape.cols;
  auto scope = scratch().scope();
  const Tensor both = scope.take(x.rows, 2 * width, DType::kF32);
  const Tensor inner = scope.take(x.rows, width, x.dtype);
  auto* pieces = scope.take_array<Piece>(ends.size());
  const auto multiply_all = [&](const Matrix& weight, Tensor from, Tensor to) {
    if (scratch().measuring()) return multiply(weight, {pieces, ends.size()}, x.rows);
    size_t count = 0;
    for (int expert = 0, first = 0; expert < std::ssize(ends); first = ends[expert++]) {
      const int rows = ends[expert] - first;
      if (rows > 0)
        pieces[count++] = {expert, from.row_range(first, rows), to.row_range(first, rows)};
    }
    multiply(weight, {pieces, count}, x.rows);
  };

  multiply_all(*bank.gate_up, x, both);
  for_each(pool(), scratch(), x.rows, 0, [&](int row, float*) {
    const Floats gates(both.row<float>(row), width);
    const float* ups = gates.data() + width;
    for (int i = 0; i < width; ++i) {
      const float gate = std::min(gates[i], args.limit);
      gates[i] = (weights != nullptr ? weights[row] : args.shared_share) *
                 (gate * sigmoid(gate) * std::clamp(ups[i], -args.limit, args.limit));
    }
    write_row(inner, row, gates, f8_if(args.rounds));
  });
  multiply_all(*bank.down, inner, y);
}

void HostBackend::mx_experts(const MxExpertsArgs& args) {
  const int rows = args.x.rows;
  const int width = args.x.cols;
  const int top_k = args.ids.cols;
  const int slots = rows * top_k;
  auto scope = scratch().scope();
  const ExpertRange held = args.routed.held();
  const std::span ends(scope.take_array<int32_t>(held.count), held.count);
  auto* places = scope.take_array<int32_t>(slots);
  auto* weights = scope.take_array<float>(slots);
  auto* sorted_weights = scope.take_array<float>(slots);
  const Tensor sorted = scope.take(slots, width, args.x.dtype);
  const Tensor y = scope.take(slots, width, args.x.dtype);

  for_each(pool(), scratch(), rows, size_t{2} * args.logits.cols,
           [&](int row, float* scores) { route_row(args, row, scores, weights + row * top_k); });
  const auto id_of = [&](int slot) { return args.ids.row<int32_t>(slot / top_k)[slot % top_k]; };
  int own_slots = slots;
  if (!scratch().measuring()) {
    std::ranges::fill(ends, 0);
    for (int slot = 0; slot < slots; ++slot) {
      if (held.holds(id_of(slot))) ++ends[id_of(slot) - held.first];
    }
    std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), 0);
    for (int slot = 0; slot < slots; ++slot) {
      if (held.holds(id_of(slot))) places[slot] = ends[id_of(slot) - held.first]++;
    }
    own_slots = ends.back();
  }
  for_each(pool(), scratch(), slots, 0, [&](int slot, float*) {
    if (!held.holds(id_of(slot))) return;
    sorted_weights[places[slot]] = weights[slot];
    std::memcpy(sorted.row<void>(places[slot]), args.x.row<void>(slot / top_k),
                width * size_of(args.x.dtype));
  });
  if (own_slots > 0)
    run_bank(args, args.routed, sorted.row_range(0, own_slots), ends, sorted_weights, y);
  run_bank(args, args.shared, args.x, {&rows, 1}, nullptr, args.out);

  for_each(pool(), scratch(), rows, 2 * width, [&](int row, float* sum) {
    std::fill_n(sum, width, 0.0F);
    for (int i = 0; i < top_k; ++i) {
      if (!held.holds(id_of(row * top_k + i))) continue;
      add_scaled(sum, read_row(y, places[row * top_k + i], sum + width).data(), 1, width);
    }
    add_scaled(sum, read_row(args.out, row, sum + width).data(), 1, width);
    write_row(args.out, row, Floats(sum, width));
  });
}

}  // namespace plait
