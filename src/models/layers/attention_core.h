// What lies between attention's projections, for one rank's heads: the op, its settings and its
// cache.
#pragma once

#include <array>
#include <string>

#include "models/layers/projections.h"
#include "models/pass.h"

namespace plait {

class AttentionCore {
 public:
  AttentionCore(ModelBuilder& builder, const std::string& module, Rope rope, DType cache_dtype,
                AttentionMask mask = {});

  // The rank's share of q_proj, k_proj and v_proj, which have so many inputs, and of o_proj.
  std::array<ProjectionSource, 3> input_sources(ModelBuilder& builder, int inputs) const;
  OutputProjection output(ModelBuilder& builder) const;

  void store(const Pass& pass, Tensor k, Tensor v) const { run(pass, {}, k, v, {}); }
  // The result lies in `scope`.
  Tensor attend(const Pass& pass, Scratch::Scope& scope, Tensor q, Tensor k, Tensor v) const;

 private:
  void run(const Pass& pass, Tensor q, Tensor k, Tensor v, Tensor out) const;

  std::string module_;
  HeadShare own_;
  Group context_;
  Deal deal_;
  AttentionArgs args_;  // What no pass changes.
  StateId cache_;
};

}  // namespace plait
