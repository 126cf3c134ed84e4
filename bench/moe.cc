// A whole expert layer of the 35B model: norm, router, routed and shared experts, and residual.
#include <cmath>
#include <string>
#include <vector>

#include "harness.h"

namespace plait::bench {
namespace {

constexpr int kHidden = 2048;
constexpr int kWidth = 512;
constexpr Routing kRouting{.experts = 256, .top_k = 8, .shared = true};

struct Bank {
  Matrix gate_up;
  Matrix down;

  Bank(Case& c, int count)
      : gate_up(c.random_matrix({WeightFormat::kFP8Block, count, 2 * kWidth, kHidden, true})),
        down(c.random_matrix({WeightFormat::kFP8Block, count, kHidden, kWidth})) {}
};

struct Layer {
  Matrix router;
  Bank routed;
  Bank shared;
};

void time_moe(Case& c, int rows) {
  constexpr double kExpertElements = 3.0 * kHidden * kWidth;
  const double missed = std::pow(1 - 1.0 * kRouting.top_k / kRouting.experts, rows);
  const double router = 1.0 * kRouting.logits() * kHidden;
  // As if routing were uniform.
  const Cost cost{.bytes = (kRouting.experts * (1 - missed) + 1) * kExpertElements + 2 * router +
                           4.0 * rows * kHidden,
                  .flops = 2.0 * rows * (kRouting.slots() * kExpertElements + router)};
  std::vector<Layer> layers;
  for (int i = Case::cold_copies(cost.bytes); i > 0; --i) {
    layers.push_back({c.random_matrix({.rows = kRouting.logits(), .cols = kHidden}),
                      Bank(c, kRouting.experts), Bank(c, 1)});
  }
  MoeArgs args{.x = c.random(rows, kHidden),
               .norm = {.weight = c.floats(std::vector<float>(kHidden, 1)), .epsilon = 1e-6F},
               .routing = kRouting,
               .ids = c.random(rows, kRouting.top_k, DType::kI32)};
  c.time(cost, static_cast<int>(layers.size()), [&](int copy) {
    const Layer& layer = layers[copy];
    args.router = &layer.router;
    args.routed = {&layer.routed.gate_up, &layer.routed.down};
    args.shared = {&layer.shared.gate_up, &layer.shared.down};
    c.backend().moe(args);
  });
}

void add_cases(Suite& suite) {
  for (const int rows : {1, 2, 4, 6, 8, 32, 256, 1024, 8192}) {
    suite.add("moe/35B/" + std::to_string(rows), [&](Case& c) { time_moe(c, rows); });
  }
}

const Family kFamily(add_cases);

}  // namespace
}  // namespace plait::bench
