// A request, as the scheduler tracks it.
#pragma once

#include <cstdint>
#include <vector>

#include "cache/block_pool.h"
#include "scheduler/plan.h"

namespace plait {

// Which of a prompt's hidden states are wanted, to be averaged.
enum class Pooling : uint8_t { kNone, kLast, kMean };

struct SequenceSpec {
  SequenceId id = 0;
  std::vector<int32_t> prompt;
  int max_length = 0;  // The prompt's length plus the most tokens to generate, which may be none.
  std::vector<int32_t> stop_tokens;
  SamplerSettings settings;
  bool steered = false;
  Pooling pooling = Pooling::kNone;
  // Sequences that are added one after another with one family, other than 0, have one prompt.
  SequenceId family = 0;
};

// What a sequence holds on the device, from its admission until it ends or is preempted.
struct Residence {
  static constexpr int kNoSlot = -1;

  int slot = kNoSlot;
  std::vector<BlockId> state_blocks;
  std::vector<BlockId> pages;
  // How far the device will have come once the steps in flight have run.
  int computed = 0;
  int tokens_sent = 0;
  int pages_sent = 0;

  int blocks() const { return static_cast<int>(state_blocks.size() + pages.size()); }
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
  SequenceId family = 0;

  State state = State::kWaiting;
  // One that is not running keeps this only while steps that touch it are in flight.
  Residence residence;
  int steps_in_flight = 0;
  int draws_in_flight = 0;
  int rows_reported = 0;  // Outlasts preemption, so that no prompt row is reported twice.

  int length() const { return static_cast<int>(tokens.size()) + draws_in_flight; }
  bool in_prompt() const { return residence.computed < prompt_length; }
  // The last page boundary inside the prompt, up to which a family shares its work.
  int fork_point() const { return (prompt_length - 1) / kPageTokens * kPageTokens; }
  // The last token is drawn but never run.
  bool generating() const { return !in_prompt() && length() < max_length; }
  bool has_page_for_next_row() const {
    return residence.computed < static_cast<int>(residence.pages.size()) * kPageTokens;
  }
};

}  // namespace plait
