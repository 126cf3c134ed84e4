#include "cli/signals.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <utility>

#include "base/error.h"

namespace plait {
namespace {

// Never closed: a handler may still be running on another thread when its catcher goes.
int doorbell = -1;
std::atomic<int> caught = 0;

void on_signal(int signal) {
  const int saved = errno;
  caught = signal;
  eventfd_write(doorbell, 1);
  errno = saved;
}

}  // namespace

SignalCatcher::SignalCatcher(std::vector<int> signals) : signals_(std::move(signals)) {
  if (doorbell < 0) doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  PLAIT_CHECK(doorbell >= 0);
  caught = 0;
  struct sigaction action = {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : signals_) sigaction(signal, &action, nullptr);
}

SignalCatcher::~SignalCatcher() {
  for (const int signal : signals_) std::signal(signal, SIG_DFL);
}

int SignalCatcher::wait(std::chrono::milliseconds timeout) {
  pollfd watched{.fd = doorbell, .events = POLLIN};
  poll(&watched, 1, static_cast<int>(timeout.count()));
  eventfd_t rings = 0;
  eventfd_read(doorbell, &rings);
  return caught.exchange(0);
}

void SignalCatcher::wake() { eventfd_write(doorbell, 1); }

}  // namespace plait
