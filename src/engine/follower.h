// What every rank but 0 does in place of an engine.
#pragma once

#include "models/model.h"
#include "parallel/ranks.h"

namespace plait {

// Waits for rank 0 to make an Engine, and runs its steps until that is destroyed. Throws Dismissed
// if rank 0 ends instead.
void follow(Backend& backend, const Model& model, Ranks& ranks);

}  // namespace plait
