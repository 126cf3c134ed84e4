// The blocks that a decoder is a stack of.
#pragma once

#include <memory>
#include <string>

#include "models/builder.h"
#include "models/pass.h"

namespace plait {

// x += f(norm(x)): a mixer or a feed-forward network.
class Layer {
 public:
  virtual ~Layer() = default;
  virtual void forward(const Pass& pass, Tensor x) const = 0;
};

// One or more gated feed-forward networks.
struct Networks {
  Matrix gate_up;
  Matrix down;
  int first = 0;  // See ExpertBank.

  ExpertBank bank() const { return {.gate_up = &gate_up, .down = &down, .first = first}; }
};

// The rank's share of its width.
Networks load_network(ModelBuilder& builder, const std::string& module, int width);

// `module` is the name that its tensors start with, such as "model.layers.0.mlp".
std::unique_ptr<Layer> make_attention(ModelBuilder& builder, const std::string& module, Norm norm,
                                      Rope rope);
std::unique_ptr<Layer> make_gated_delta(ModelBuilder& builder, const std::string& module,
                                        Norm norm);
std::unique_ptr<Layer> make_mlp(ModelBuilder& builder, const std::string& module, Norm norm);
std::unique_ptr<Layer> make_moe(ModelBuilder& builder, const std::string& module, Norm norm);

}  // namespace plait
