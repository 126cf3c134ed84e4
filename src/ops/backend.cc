#include "ops/backend.h"

namespace plait {

void Backend::norm_linear(const NormLinearArgs& args) {
  auto scope = scratch().scope();
  const Tensor normed = scope.take(args.x.rows, args.x.cols);
  rms_norm({.x = args.x, .norm = args.norm, .out = normed});
  for (const Projection& projection : args.projections) {
    linear({.x = normed, .projection = projection});
  }
}

void Backend::mlp(const MlpArgs& args) {
  auto scope = scratch().scope();
  const Projection inner{.weight = args.gate_up,
                         .out = scope.take(args.x.rows, args.down->shape.cols)};
  norm_linear({.x = args.x, .norm = args.norm, .projections = {&inner, 1}});
  linear({.x = inner.out, .projection = {.weight = args.down, .out = args.x}, .accumulate = true});
}

void Backend::moe(const MoeArgs& args) {
  const int rows = args.x.rows;
  auto scope = scratch().scope();
  const Tensor normed = scope.take(rows, args.x.cols);
  const Tensor logits = scope.take(rows, args.routing.logits(), DType::kF32);
  const Tensor weights = scope.take(rows, args.routing.slots(), DType::kF32);
  rms_norm({.x = args.x, .norm = args.norm, .out = normed});
  linear({.x = normed, .projection = {.weight = args.router, .out = logits}});
  route({.logits = logits, .routing = args.routing, .ids = args.ids, .weights = weights});
  experts({.x = normed,
           .ids = args.ids,
           .weights = weights,
           .routed = args.routed,
           .shared = args.shared,
           .residual = args.part.empty() ? args.x : args.part,
           .accumulate = args.part.empty()});
}

}  // namespace plait
