// The parts of a step, for back ends that watch another.
#pragma once

#include <cstdint>

#include "ops/batch.h"

namespace plait {

struct StepPart {
  enum Kind : uint8_t {
    kModel,    // The embedding, and from Backend::begin_layer on the layers.
    kDrafter,  // Drafting, or observing the model's pass.
    kHead,     // From the last layer's output to the draws and their scores.
  };

  Kind kind = kModel;
  // The rows of the ops' tensors, until an op derives another batch. Null: as before.
  const Batch* batch = nullptr;
  int first_row = 0;
  bool sampled = false;  // Only Batch::sample_rows.
};

}  // namespace plait
