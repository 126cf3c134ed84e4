// A scheduler whose steps are spelled out, with no device behind it.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <string>

#include "scheduler/scheduler.h"

namespace plait {

inline constexpr int32_t kStopToken = 9;

class SchedulerTest : public testing::Test {
 protected:
  void start(int blocks, int seqs = 4) {
    limits_.seqs = seqs;
    cache_.blocks = blocks;
    scheduler_.emplace(limits_, cache_);
  }

  void add(SequenceId id, int prompt, int max_tokens, int priority = 0) {
    scheduler_->add({.id = id,
                     .prompt = std::vector<int32_t>(prompt),
                     .max_length = prompt + max_tokens,
                     .stop_tokens = {kStopToken},
                     .priority = priority});
  }

  // Plans a step, and spells it: "1g1* 2p64" is one generating row of sequence 1, which draws, and
  // 64 prompt rows of sequence 2.
  std::string plan(int piped = 0) {
    StepPlan step;
    if (!scheduler_->plan(step, 0, piped)) return "";
    std::vector<std::byte> bytes(limits_.descriptor_bytes());
    step.descriptor.write(bytes);
    const StepEntry* entry = reinterpret_cast<const StepHeader*>(bytes.data())->entries();
    std::string text;
    for (const StepMember& member : step.members) {
      text += (text.empty() ? "" : " ") + std::to_string(member.id) +
              (entry->start == kAfterLastStep ? "g" : "p") + std::to_string(entry->rows) +
              (entry->sampled != 0 ? "*" : "");
      ++entry;
    }
    in_flight_.push_back(step);
    return text;
  }

  std::span<const Progress> commit(int32_t token = 1) {
    const std::vector<int32_t> draws(in_flight_.front().descriptor.shape().samples, token);
    const auto progress = scheduler_->commit(in_flight_.front(), draws);
    in_flight_.pop_front();
    for (const Progress& each : progress) {
      if (each.end != Progress::End::kNone) finished_[each.member.id] = each.cached_tokens;
    }
    scheduler_->audit();
    return progress;
  }

  std::string step() {
    std::string text = plan();
    commit();
    return text;
  }

  StepLimits limits_{.rows = 192, .generating_rows = 8, .length = 512, .state_blocks = 1};
  CacheOptions cache_;
  std::map<SequenceId, int> finished_;  // With their cached tokens.
  std::optional<Scheduler> scheduler_;
  std::deque<StepPlan> in_flight_;
};

}  // namespace plait
