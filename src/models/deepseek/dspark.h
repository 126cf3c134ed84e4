// DSpark: a few layers fill in a block of noise tokens after the anchor, in one pass. They see the
// model's past through windows of their own. Each draft then leans on the one before it, by a
// low-rank table of token pairs.
#pragma once

#include <memory>

#include "models/deepseek/parts.h"
#include "models/drafter.h"

namespace plait::deepseek {

// The embedding and the head are the model's.
std::unique_ptr<Drafter> make_dspark(const Parts& parts, const DSparkConfig& config,
                                     const TokenTable& embedding, const TokenTable& head);

}  // namespace plait::deepseek
