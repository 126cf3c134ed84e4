// What makes the records and index keys that some layers share.
#pragma once

#include "models/deepseek/parts.h"

namespace plait::deepseek {

// A compressor's state, as any layer may name it.
struct Records {
  PagedEntries latents;
  PagedEntries keys;
  StateId latent_state = 0;
  StateId key_state = 0;

  PagedEntries placed_latents(const Pass& pass) const {
    return {latents.format, latents.ratio, pass.state.paged(latent_state), latents.deal};
  }
  PagedEntries placed_keys(const Pass& pass) const {
    return {keys.format, keys.ratio, pass.state.paged(key_state), keys.deal};
  }
};

class Compressor {
 public:
  // `module` is the layer's attention.
  Compressor(const Parts& parts, const std::string& module, int ratio, const float* frequencies);

  const Records& records() const { return records_; }
  void forward(const Pass& pass, Tensor x) const;

 private:
  const float* frequencies_;
  Matrix values_and_gates_;
  Norm norm_;
  Matrix key_;
  Norm key_norm_;
  Records records_;
  OpenGroups open_;
  StateId open_state_ = 0;
};

}  // namespace plait::deepseek
