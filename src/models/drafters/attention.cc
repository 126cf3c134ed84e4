#include "models/drafters/attention.h"

namespace plait {

DraftAttention::DraftAttention(ModelBuilder& builder, const std::string& module, int inputs,
                               Rope rope, AttentionMask mask)
    : core_(builder, module, rope, DType::kBF16, mask),
      queries_(builder, {}, {core_.input_sources(builder, inputs).data(), 1}),
      keys_and_values_(builder, {}, {&core_.input_sources(builder, inputs)[1], 2}),
      output_(core_.output(builder)) {}

void DraftAttention::store(const Pass& pass, Tensor x, std::optional<Norm> norm) const {
  auto scope = pass.backend.scratch().scope();
  const auto outputs = keys_and_values_.apply(pass.backend, scope, x, norm);
  core_.store(pass, outputs[0], outputs[1]);
}

Tensor DraftAttention::attend(const Pass& pass, Scratch::Scope& scope, Tensor x,
                              std::optional<Norm> norm) const {
  const Tensor q = queries_.apply(pass.backend, scope, x, norm)[0];
  const auto outputs = keys_and_values_.apply(pass.backend, scope, x, norm);
  return core_.attend(pass, scope, q, outputs[0], outputs[1]);
}

}  // namespace plait
