// Attention over a layer's own window, and over records that a layer below may have made and
// chosen.
#pragma once

#include <optional>

#include "models/deepseek/indexer.h"

namespace plait::deepseek {

class Attention {
 public:
  // `records` are those that the layer reads, if any.
  Attention(const Parts& parts, const std::string& module, const DeepSeekLayer& layer,
            const Records& records, const float* frequencies);

  // See SparseAttentionArgs::whole_block.
  void forward(const Pass& pass, const Input& x, const Choices& choices, bool whole_block,
               Tensor out) const;
  // Only adds to the window. `kv` is the product of its wkv.
  void store(const Pass& pass, Tensor kv) const {
    pass.backend.sparse_attention(window_args(pass, kv));
  }

 private:
  SparseAttentionArgs window_args(const Pass& pass, Tensor kv) const;
  void attend(Backend& backend, SparseAttentionArgs args) const;

  Group tensor_;
  Group context_;
  bool rounds_;
  const float* frequencies_;
  std::optional<Records> records_;
  std::optional<Indexer> indexer_;
  Matrix query_and_latent_;
  Norm query_norm_;
  Norm latent_norm_;
  Matrix queries_;  // Its own, and then the indexer's.
  const float* sinks_ = nullptr;
  Matrix by_group_;
  Matrix output_;
  WindowRing ring_;
  StateId ring_state_;
};

}  // namespace plait::deepseek
