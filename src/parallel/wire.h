// A line between rank 0 and one other, for the host's messages.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

namespace plait {

// One thread may send while another receives. Both throw std::runtime_error once the line is
// broken.
class Wire {
 public:
  virtual ~Wire() = default;

  virtual void send(std::span<const std::byte> message) = 0;
  // Nothing if no message has come in that time.
  virtual std::optional<std::vector<std::byte>> receive(std::chrono::milliseconds patience) = 0;
};

}  // namespace plait
