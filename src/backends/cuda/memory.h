// Kernels that only move bytes. They run in dry runs too.
#pragma once

#include "backends/cuda/queue.h"

namespace plait::cuda {

// Between device or pinned memory. Addresses and size are multiples of 4.
void copy_words(Queue& queue, void* to, const void* from, size_t bytes);

// Within the device's memory.
void copy_blocks(Queue& queue, const BlockCopies& copies);

// Reads a buffer that is not all zeros once, as fast as the GPU can.
void read_through(Queue& queue, void* buffer, size_t bytes);

}  // namespace plait::cuda
