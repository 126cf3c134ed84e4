// What the kernels of sparse_attention are given.
#pragma once

#include "backends/cuda/sparse/window.h"

namespace plait::cuda::sparse {

struct Attention {
  Windows windows;
  int heads;
  int first_prompt_row;
};

void attend_generating(Queue& queue, const Attention& attention);
void attend_prompts_mma(Queue& queue, const Attention& attention);
void attend_prompts_wgmma(Queue& queue, const Attention& attention);

inline constexpr int kMmaHeads = 16;  // Of a block.

}  // namespace plait::cuda::sparse
