// The back end for Intel GPUs. Its kernels are in a module of their own (backends/xpu/sycl), which
// is loaded at the first of these calls.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ops/backend.h"

namespace plait::xpu {

struct Options {
  // Use the vector units, even on a card that has matrix engines.
  bool portable = false;
  int device = 0;  // Among the visible ones.
};

// Why there is no Intel GPU to run on, with the cure; nothing when there is one.
std::optional<std::string> why_no_gpu();
// The same, but SYCL's CPU device will do.
std::optional<std::string> unavailable_reason();

int visible_gpus();

// On SYCL's CPU device, with a warning, when there is no GPU. Matrix engines and graphs are first
// checked (self_check.h), and dropped with a warning if they fail. Throws ConfigError.
std::unique_ptr<Backend> make_backend(const Options& options = {});

// For a back end from `make_backend`, whose memory goes to and from the host's `transport`.
std::unique_ptr<Transport> join_group(Backend& backend, std::unique_ptr<Transport> transport,
                                      int size, int rank);

}  // namespace plait::xpu
