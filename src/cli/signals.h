// Ctrl-C and SIGTERM, as something that a thread can wait for.
#pragma once

#include <chrono>
#include <vector>

namespace plait {

// Catches the signals while it lives. There is at most one at a time.
class SignalCatcher {
 public:
  explicit SignalCatcher(std::vector<int> signals);
  ~SignalCatcher();
  SignalCatcher(const SignalCatcher&) = delete;
  SignalCatcher& operator=(const SignalCatcher&) = delete;

  // The signal that came since the last call, or 0 after `timeout` or a `wake`.
  int wait(std::chrono::milliseconds timeout);

  // From any thread.
  void wake();

 private:
  std::vector<int> signals_;
};

}  // namespace plait
