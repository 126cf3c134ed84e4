// A layer's two sublayers, in the model or in its drafter.
#pragma once

#include "models/deepseek/attention.h"
#include "models/deepseek/experts.h"
#include "models/deepseek/streams.h"

namespace plait::deepseek {

struct Block {
  // `prefix` ends with a dot.
  Block(const Parts& parts, const std::string& prefix, const DeepSeekLayer& layer,
        const Records& records, const float* frequencies, ExpertCounts counts)
      : to_attention(Connection::load(parts, prefix, "attn")),
        attention(parts, prefix + "attn", layer, records, frequencies),
        to_experts(Connection::load(parts, prefix, "ffn")),
        experts(parts, prefix + "ffn", counts) {}

  // `x` is from entering `to_attention`.
  void forward(const Pass& pass, Streams& streams, const Input& x, const Choices& choices,
               bool whole_block = false) const {
    attention.forward(pass, x, choices, whole_block, streams.result());
    experts.forward(pass.backend, streams.enter(to_experts), streams.result());
  }

  Connection to_attention;
  Attention attention;
  Connection to_experts;
  Experts experts;
};

}  // namespace plait::deepseek
