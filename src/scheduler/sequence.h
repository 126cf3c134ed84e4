// A request, as the scheduler tracks it.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "cache/cache.h"
#include "scheduler/reach.h"
#include "scheduler/spec.h"

namespace plait {

// What a sequence holds on the device, from its admission until it ends or is preempted.
struct Residence {
  static constexpr int kNoSlot = -1;

  int slot = kNoSlot;
  Lease lease;
  // How far the device will have come once the steps in flight have run, if it accepts all drafts.
  int computed = 0;
  int tokens_sent = 0;
  int pages_sent = 0;
  DeepRun deep{0};
};

// The least is served first, and preempted last.
struct Rank {
  // Of a sequence that has been overtaken too often.
  static constexpr int64_t kOverdue = std::numeric_limits<int64_t>::min();

  int64_t priority = 0;
  uint64_t arrival = 0;

  auto operator<=>(const Rank&) const = default;
};

struct Sequence {
  enum class State : uint8_t { kWaiting, kRunning, kEnded };

  SequenceId id = 0;
  std::vector<int32_t> tokens;  // The prompt, then the draws that have reached the host.
  int prompt_length = 0;
  int max_length = 0;
  std::vector<int32_t> stop_tokens;  // Sorted.
  SamplerSettings settings;
  bool steered = false;
  Pooling pooling = Pooling::kNone;
  Claim claim;
  Rank rank;

  State state = State::kWaiting;
  // One that is not running keeps this only while steps that touch it are in flight.
  Residence residence;
  int steps_in_flight = 0;
  uint64_t turns = 0;  // The steps up to and including its last.
  int draws_in_flight = 0;
  int overtaken = 0;
  // These outlast preemption.
  int rows_reported = 0;
  std::optional<int> cached_tokens;  // At its first admission.

  int length() const { return static_cast<int>(tokens.size()) + draws_in_flight; }
  int pages() const { return ceil_div(length(), kPageTokens); }
  bool overdue() const { return rank.priority == Rank::kOverdue; }
  bool in_prompt() const { return residence.computed < prompt_length; }
  bool reports_rows() const {
    return pooling != Pooling::kNone || settings.prompt_logprobs != kNoLogprobs;
  }
  // The first row that has to run whatever the cache holds.
  int first_output() const {
    return std::min(prompt_length - 1, reports_rows() ? rows_reported : prompt_length);
  }
  int skippable_pages() const { return first_output() / kPageTokens; }
  // The last token is drawn but never run.
  bool generating() const { return !in_prompt() && length() < max_length; }
  // The rows that its pages have room for.
  int room() const {
    return static_cast<int>(residence.lease.pages.size()) * kPageTokens - residence.computed;
  }
  bool has_page_for_next_row() const { return room() > 0; }
};

}  // namespace plait
