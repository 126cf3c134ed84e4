// The host as a Device, for back ends that compute on the CPU.
#pragma once

#include <memory>

#include "ops/device.h"

namespace plait {

// Its memory() honours cgroup limits. An allocation costs memory only once it is touched.
std::unique_ptr<Device> make_host_device();

}  // namespace plait
