// A timeline for Perfetto, in the JSON array form of the Trace Event Format, which also loads if a
// killed server has left it unclosed. A process is a rank.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>

#include "base/private_file.h"
#include "trace/time/phase_times.h"

namespace plait::trace {

// By now_ns. A request that ended early has 0 for what it did not reach.
struct Life {
  uint64_t id = 0;
  std::string label;
  int64_t arrived_ns = 0;
  int64_t admitted_ns = 0;
  int64_t first_token_ns = 0;
  int64_t ended_ns = 0;
};

// All throw ConfigError if the file cannot be written.
class Timeline {
 public:
  explicit Timeline(const std::filesystem::path& path);

  void add_step(bool prefill, std::span<const Span> spans);
  // Spans that belong to no step.
  void add(std::span<const Span> spans);
  void add(const Life& life);
  // Returns the lines of a summary by phase.
  std::vector<std::string> close();

 private:
  int thread_of(const Span& span, std::string& text);
  std::string time_of(int64_t ns) const;

  PrivateFile file_;
  int64_t start_ns_ = now_ns();
  std::set<std::pair<int, int>> named_;               // Ranks, and their threads.
  std::map<std::pair<int, bool>, PhaseTimes> times_;  // By rank, and whether of decoding.
};

}  // namespace plait::trace
