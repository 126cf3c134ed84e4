// The mixture of experts that every layer has.
#pragma once

#include "models/deepseek/parts.h"

namespace plait::deepseek {

class Experts {
 public:
  Experts(const Parts& parts, const std::string& module, ExpertCounts counts);

  void forward(Backend& backend, const Input& x, Tensor out) const;

 private:
  struct Bank {
    Matrix gate_up;
    Matrix down;
  };

  static Bank load_bank(const Parts& parts, std::span<const std::string> modules, Range own,
                        double share_read);

  Group group_;
  int top_k_;
  MxExpertsArgs settings_;
  Matrix router_;
  Bank routed_;
  Bank shared_;
};

}  // namespace plait::deepseek
