#include "cli/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <deque>
#include <memory>

#include "base/format.h"

namespace plait {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kLogPeriod = std::chrono::seconds(5);
constexpr auto kRateWindow = std::chrono::seconds(5);
constexpr size_t kBarColumns = 20;

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  // After a failure, the message gets a line of its own.
  ~ProgressBar() {
    if (line_open_) std::fputc('\n', stderr);
  }

  void report(const DownloadProgress& progress) {
    const Clock::time_point now = Clock::now();
    recent_.push_back({now, progress.done_bytes});
    while (now - recent_.front().time > kRateWindow) recent_.pop_front();
    const bool finished = progress.done_bytes == progress.total_bytes;
    if (terminal_) {
      const std::string line = describe(progress).substr(0, terminal_columns() - 1);
      std::fprintf(stderr, "\r%s\x1b[K%s", line.c_str(), finished ? "\n" : "");
      line_open_ = !finished;
    } else if (finished || now >= next_log_) {
      std::fprintf(stderr, "%s\n", describe(progress).c_str());
      next_log_ = now + kLogPeriod;
    }
  }

 private:
  struct Sample {
    Clock::time_point time;
    uint64_t done_bytes;
  };

  std::string describe(const DownloadProgress& progress) const {
    const auto done = static_cast<double>(progress.done_bytes);
    const auto total = static_cast<double>(progress.total_bytes);
    const double fraction = total > 0 ? done / total : 1;
    std::string line = str("Downloading {:3}% ", static_cast<int>(fraction * 100));
    if (terminal_) {
      const std::string filled(static_cast<size_t>(fraction * kBarColumns), '=');
      line += str("[{:{}}] ", filled, kBarColumns);
    }
    line += str("{} of {}", format_bytes(progress.done_bytes), format_bytes(progress.total_bytes));
    if (progress.done_bytes == progress.total_bytes) return line;
    const std::chrono::duration<double> window = recent_.back().time - recent_.front().time;
    const double rate = (done - static_cast<double>(recent_.front().done_bytes)) / window.count();
    if (rate >= 1) {
      const auto left_s = static_cast<int64_t>((total - done) / rate);
      line += str(", {}/s, {}:{:02} left", format_bytes(static_cast<uint64_t>(rate)), left_s / 60,
                  left_s % 60);
    }
    return str("{}  {}", line, progress.file);
  }

  bool terminal_ = isatty(STDERR_FILENO) == 1;
  bool line_open_ = false;
  Clock::time_point next_log_;
  std::deque<Sample> recent_;
};

}  // namespace

ProgressCallback download_progress_bar() {
  return [bar = std::make_shared<ProgressBar>()](const DownloadProgress& progress) {
    bar->report(progress);
  };
}

}  // namespace plait
