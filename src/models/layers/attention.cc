// x += o_proj · attention(q_proj, k_proj, v_proj · norm(x))
#include "models/layers/attention_core.h"
#include "models/layers/layer.h"

namespace plait {
namespace {

class AttentionLayer : public Layer {
 public:
  AttentionLayer(ModelBuilder& builder, const std::string& module, Norm norm, Rope rope)
      : core_(builder, module, rope, builder.config().attention.cache_dtype),
        input_(builder, norm, core_.input_sources(builder, builder.config().hidden)),
        output_(core_.output(builder)) {}

  void forward(const Pass& pass, Tensor x) const override {
    auto scope = pass.backend.scratch().scope();
    const auto [q, k, v, none] = input_.apply(pass.backend, scope, x);
    output_.add(pass.backend, core_.attend(pass, scope, q, k, v), x);
  }

 private:
  AttentionCore core_;
  InputProjection input_;
  OutputProjection output_;
};

}  // namespace

std::unique_ptr<Layer> make_attention(ModelBuilder& builder, const std::string& module, Norm norm,
                                      Rope rope) {
  return std::make_unique<AttentionLayer>(builder, module, norm, rope);
}

}  // namespace plait
