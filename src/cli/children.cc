#include "cli/children.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>

#include "base/error.h"
#include "base/format.h"

namespace plait {

Children::~Children() {
  using namespace std::chrono_literals;
  const auto deadline =
      std::chrono::steady_clock::now() + (std::uncaught_exceptions() > 0 ? 0s : 10s);
  for (const pid_t process : processes_) {
    while (waitpid(process, nullptr, WNOHANG) == 0) {
      if (std::chrono::steady_clock::now() > deadline) kill(process, SIGKILL);
      std::this_thread::sleep_for(5ms);
    }
  }
}

void Children::start(std::vector<std::string> arguments, std::span<const int> inherited) {
  // By its own name, under which it finds its libraries and shows in lists of processes.
  arguments.insert(arguments.begin(), std::filesystem::read_symlink("/proc/self/exe"));
  std::vector<char*> pointers;
  pointers.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);
  std::vector<int> copies(inherited.begin(), inherited.end());

  const pid_t process = fork();
  if (process < 0) {
    throw ConfigError(
        str("Cannot start another rank: {}. Raise the limit on processes.", std::strerror(errno)));
  }
  if (process > 0) return processes_.push_back(process);

  // Other threads may have held locks, so only system calls are safe from here on.
  constexpr int kMostOpen = 1024;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::signal(SIGINT, SIG_IGN);
  std::signal(SIGTERM, SIG_IGN);
  int next = kFirstInherited;
  for (int& copy : copies)
    copy = fcntl(copy, F_DUPFD_CLOEXEC, next + static_cast<int>(copies.size()));
  for (const int copy : copies) dup2(copy, next++);
  while (next < kMostOpen) close(next++);  // The server's socket is among them.
  execv(pointers[0], pointers.data());
  _exit(EXIT_FAILURE);
}

}  // namespace plait
