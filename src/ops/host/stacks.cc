// The ops on stacks of ops/collectives.h, and those of ops/best_logits.h.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "ops/host/rows.h"
#include "ops/host_backend.h"

namespace plait {

using namespace host;

void HostBackend::copy_stack(const CopyStackArgs& args) {
  for_each(pool(), scratch(), args.to.first.rows, 0, [&](int row, float*) {
    for (int i = 0; i < args.to.count; ++i) {
      const int cols = i + 1 < args.to.count ? args.to.first.cols : args.last_cols;
      std::memcpy(args.to[i].row<void>(row), args.from[i].row<void>(row),
                  cols * size_of(args.to.first.dtype));
    }
  });
}

void HostBackend::sum_stack(const SumStackArgs& args) {
  const size_t cols = args.out.cols;
  for_each(pool(), scratch(), args.out.rows, 2 * cols, [&](int row, float* memory) {
    const Floats sum = read_row(args.parts[0], row, memory);
    const auto add = [&](const Tensor& x) {
      std::ranges::transform(sum, read_row(x, row, memory + cols), sum.begin(), std::plus());
    };
    for (int i = 1; i < args.parts.count; ++i) add(args.parts[i]);
    if (args.accumulate) add(args.out);
    write_row(args.out, row, sum);
  });
}

void HostBackend::merge_stack(const MergeStackArgs& args) {
  const int heads = args.log_masses.first.cols;
  const int dim = args.out.cols / heads;
  for_each(pool(), scratch(), args.out.rows * heads, size_t{2} * dim, [&](int task, float* memory) {
    const int row = task / heads;
    const int head = task % heads;
    const auto log_mass = [&](int i) { return args.log_masses[i].row<float>(row)[head]; };
    float peak = -INFINITY;
    for (int i = 0; i < args.parts.count; ++i) peak = std::max(peak, log_mass(i));
    const Floats out(memory, dim);
    std::ranges::fill(out, 0);
    float total = 0;
    for (int i = 0; i < args.parts.count; ++i) {
      if (log_mass(i) == -INFINITY) continue;
      const float mass = std::exp(log_mass(i) - peak);
      total += mass;
      const Floats part = read_row(args.parts[i].col_range(head * dim, dim), row, memory + dim);
      add_scaled(out.data(), part.data(), mass, dim);
    }
    for (float& value : out) value /= std::max(total, 1.0F);
    if (!args.gated_q.empty()) {
      const Floats gates =
          read_row(args.gated_q.col_range((2 * head + 1) * dim, dim), row, memory + dim);
      for (int i = 0; i < dim; ++i) out[i] *= sigmoid(gates[i]);
    }
    write_row(args.out.col_range(head * dim, dim), row, out, f8_if(args.rounds));
  });
}

void HostBackend::list_best(const ListBestArgs& args) {
  const int spans = args.lists.cols / best_list_words(1);
  auto scope = scratch().scope();
  auto* orders = scope.take_array<int32_t>(size_t{kBestSpan} * pool().threads());
  if (scratch().measuring()) return;
  pool().run(args.logits.rows * spans, [&](int task, int thread) {
    const int first = task % spans * kBestSpan;
    const float* logits = args.logits.row<float>(task / spans);
    const auto logit = [&](int i) { return std::isnan(logits[i]) ? INFINITY : logits[i]; };
    const std::span order(orders + thread * kBestSpan,
                          std::clamp(args.logits.cols - first, 0, kBestSpan));
    const std::span best = order.first(std::min<size_t>(order.size(), kBestTokens));
    std::iota(order.begin(), order.end(), first);
    std::ranges::partial_sort(order, best.end(), {},
                              [&](int i) { return std::pair(-logit(i), i); });
    std::ranges::sort(best);
    TokenLogit* list = args.lists.row<TokenLogit>(task / spans) + task % spans * kBestTokens;
    std::fill_n(list, kBestTokens, TokenLogit{-1, 0});
    for (const int i : best) *list++ = {args.first_token + i, logit(i)};
  });
}

void HostBackend::spread_best(const SpreadBestArgs& args) {
  for_each(pool(), scratch(), args.out.rows, 0, [&](int row, float*) {
    auto* out = args.out.row<float>(row);
    std::fill_n(out, args.out.cols, -INFINITY);
    for (const auto [token, logit] :
         std::span(args.lists.row<TokenLogit>(row), args.lists.cols / 2)) {
      if (token >= 0) out[token] = logit;
    }
  });
}

}  // namespace plait
