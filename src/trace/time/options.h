// What is asked of timing. Every rank has the same.
#pragma once

#include <filesystem>
#include <optional>

namespace plait::trace {

struct TimingOptions {
  std::filesystem::path file;    // A timeline from the start. Empty: none.
  std::filesystem::path folder;  // For timelines on request. Empty: none may be asked for.
  int skipped_steps = 0;         // At the start of each timeline.
  std::optional<int> most_steps;
  bool logs = false;    // A line for each step with prompts,
  int log_every = 100;  // and for one in so many others.

  bool wanted() const { return !file.empty() || !folder.empty() || logs; }
};

}  // namespace plait::trace
