// What a step takes through a pipeline, as one run of device memory: its batch's arrays, which only
// the first stage can work out, and what the model carries.
#pragma once

#include <span>
#include <vector>

#include "models/model.h"

namespace plait {

struct Parcel {
  static size_t bytes_for(const StepShape& shape, std::span<const RowFormat> formats);

  Parcel(std::byte* memory, const StepShape& shape, std::span<const RowFormat> formats);

  int32_t* sample_rows = nullptr;
  RowInfo* rows = nullptr;
  SeqInfo* seqs = nullptr;
  std::vector<Tensor> carried;

  std::span<std::byte> onward;  // What goes from a stage to the next,
  std::span<std::byte> back;    // and from the last to the first.
};

}  // namespace plait
