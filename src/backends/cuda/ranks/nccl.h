// The transport between GPUs.
#pragma once

#include <memory>
#include <string>

#include "backends/cuda/queue.h"
#include "ops/collectives.h"

namespace plait::cuda {

// See join_group. Graphs that hold its calls must not outlive it.
std::unique_ptr<Transport> join_nccl(Queue& queue, Device& device, const std::string& name,
                                     int size, int rank);

}  // namespace plait::cuda
