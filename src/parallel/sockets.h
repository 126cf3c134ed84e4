// Wires over stream sockets: a pair for the ranks of one host, and TCP between hosts.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "base/descriptor.h"
#include "parallel/wire.h"

namespace plait {

std::unique_ptr<Wire> make_wire(Descriptor socket);

// All that follows throws ConfigError.
class Listener {
 public:
  // On that address alone. Port 0 takes a free one.
  Listener(const std::string& host, int port);

  int port() const;
  // Null if nobody has called in that time.
  std::unique_ptr<Wire> accept(std::chrono::milliseconds patience) const;

 private:
  Descriptor socket_;
};

// Keeps trying, since the listener may start later.
std::unique_ptr<Wire> dial(const std::string& host, int port, std::chrono::seconds patience);

}  // namespace plait
