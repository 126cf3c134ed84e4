// The pre-norm decoder that every supported family is: an embedding, layers and a head.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "models/layers/layer.h"
#include "models/layers/token_table.h"

namespace plait {

// A head is most of what a draft reads, and its rounding can change no output. So drafters take a
// 16-bit one in INT8.
TokenTable load_draft_head(ModelBuilder& builder, const std::string& module, int rows);

class Decoder {
 public:
  enum class Role : uint8_t { kTarget, kDrafter };

  Decoder(ModelBuilder& builder, Role role);

  // What the names of its tensors start with.
  const std::string& prefix() const { return prefix_; }
  const TokenTable& embedding() const { return embedding_; }
  // The head, for a drafter that has none. `builder` is over this model's files.
  TokenTable draft_head(ModelBuilder& builder) const;

  // As in Model, but for one stage.
  void forward(const Pass& pass, Tensor x, const Taps& taps = {}) const;
  void logits(Backend& backend, Tensor x, Tensor out, Logits wanted) const;
  void hidden_states(Backend& backend, Tensor x, Tensor out) const;

 private:
  struct Block {
    std::unique_ptr<Layer> mixer;
    std::unique_ptr<Layer> feed_forward;
  };

  void load_ends(ModelBuilder& builder, Role role);
  void load_layers(ModelBuilder& builder);

  std::string prefix_;
  std::string head_module_ = "lm_head";
  TokenTable embedding_;
  Range layers_;
  std::vector<Block> blocks_;
  Norm final_norm_;
  TokenTable head_;
};

}  // namespace plait
