// Further processes of this program, which do not outlive it.
#pragma once

#include <sys/types.h>

#include <span>
#include <string>
#include <vector>

namespace plait {

class Children {
 public:
  // The number that a child finds its first inherited descriptor at. Others follow.
  static constexpr int kFirstInherited = 3;

  Children() = default;
  // Gives them a few seconds to end by themselves.
  ~Children();
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;

  // Only from the main thread, since a child ends with the thread that started it. It ignores the
  // signals that ask a server to stop, which are for its parent to act on. Throws ConfigError.
  void start(std::vector<std::string> arguments, std::span<const int> inherited);

 private:
  std::vector<pid_t> processes_;
};

}  // namespace plait
