// The back end for NVIDIA GPUs.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ops/backend.h"

namespace plait::cuda {

struct Options {
  // Use the kernels for compute capability 8.0 and up, even on a GPU that has faster ones.
  bool portable = false;
  // Among the visible GPUs. With any but the first, only the calling thread may use the back end.
  int device = 0;
  // Other ranks use this GPU too. Its host may then have fewer cores than their spinning threads,
  // so ours yield to NCCL's.
  bool shared = false;
};

// Why there is no GPU to run on, with the cure; nothing when there is one. Needs no driver.
std::optional<std::string> unavailable_reason();

int visible_devices();

// Throws ConfigError when there is no GPU.
std::unique_ptr<Backend> make_backend(const Options& options = {});

// NCCL is loaded at the first of these calls, and ConfigError says how to get it. One rank of a
// group makes a name for it, with which all join, each with a back end from `make_backend`.
std::string name_group();
std::unique_ptr<Transport> join_group(Backend& backend, const std::string& name, int size,
                                      int rank);

}  // namespace plait::cuda
