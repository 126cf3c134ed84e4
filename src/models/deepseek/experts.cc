#include "models/deepseek/experts.h"

#include <array>

#include "base/format.h"

namespace plait::deepseek {

Experts::Experts(const Parts& parts, const std::string& module, ExpertCounts counts)
    : group_(parts.shard().tensor),
      top_k_(counts.top_k),
      settings_{
          .bias = parts.builder.floats(module + ".gate.bias", {counts.experts}, {-0.01F, 0.01F}),
          .scale = parts.config.routed_scale,
          .limit = parts.config.swiglu_limit,
          .rounds = parts.config.precision.rounds_inputs},
      router_(parts.plain({module + ".gate", counts.experts}, parts.hidden())) {
  const auto [experts, width] =
      parts.shard().experts(counts.experts, parts.config.expert_width, kMicroGroup);
  shared_ = load_bank(parts, std::array{module + ".shared_experts"}, width, 1);
  std::vector<std::string> modules(experts.count);
  for (int i = 0; i < experts.count; ++i)
    modules[i] = str("{}.experts.{}", module, experts.first + i);
  routed_ = load_bank(parts, modules, width, static_cast<double>(counts.top_k) / counts.experts);
  settings_.routed.first = experts.first;
  if (experts.count < counts.experts)
    settings_.shared_share = 1.0F / static_cast<float>(group_.size);
}

Experts::Bank Experts::load_bank(const Parts& parts, std::span<const std::string> modules,
                                 Range own, double share_read) {
  const int width = parts.config.expert_width;
  const auto count = static_cast<int>(modules.size());
  std::vector<Module> gates_and_ups;
  std::vector<Module> downs;
  for (const std::string& module : modules) {
    gates_and_ups.push_back({module + ".w1", width, own});
    gates_and_ups.push_back({module + ".w3", width, own});
    downs.push_back({module + ".w2", parts.hidden(), {}, own});
  }
  return {parts.microscaled(gates_and_ups, parts.hidden(),
                            {.gated = true, .count = count, .share_read = share_read}),
          parts.microscaled(downs, width,
                            {.adds_to_residual = true, .count = count, .share_read = share_read})};
}

void Experts::forward(Backend& backend, const Input& x, Tensor out) const {
  auto scope = backend.scratch().scope();
  MxExpertsArgs args = settings_;
  args.x = x.rounded;
  args.logits = scope.take(out.rows, router_.shape.rows, DType::kF32);
  args.routed.gate_up = &routed_.gate_up;
  args.routed.down = &routed_.down;
  args.shared = {&shared_.gate_up, &shared_.down};
  args.ids = scope.take(out.rows, top_k_, DType::kI32);
  args.out = group_.size > 1 ? scope.take(out.rows, out.cols, out.dtype) : out;
  backend.begin_phase(kExperts);
  backend.linear({.x = x.exact, .projection = {.weight = &router_, .out = args.logits}});
  backend.mx_experts(args);
  if (group_.size > 1) backend.all_reduce({group_, args.out, out});
}

}  // namespace plait::deepseek
