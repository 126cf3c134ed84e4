// What a scheduler tells other ranks, and what one of them answers. The orders are the calls of
// Runner, which each rank makes on its own.
#pragma once

#include <cstdint>
#include <vector>

#include "base/message.h"
#include "runner/runner.h"

namespace plait {

// It comes first in a message, with whether an answer is wanted. After a kRetire, a step's report
// follows any answer, in a message of its own, if StepWatch::has_news.
enum class Order : uint8_t { kLaunch, kTurn, kAwaitDrafts, kFinish, kRetire, kStop };

void save_plan(const StepPlan& plan, Message& message);
// See StepWriter::load.
void load_plan(Message& message, StepPlan& plan, std::vector<std::vector<int32_t>>& histories);

void save_steering(const SteeringTable& table, int rows, Message& message);
void load_steering(Message& message, const SteeringTable& table);

// `hidden` is the width of a pooled row.
void save_results(const StepResults& results, const StepPlan& plan, int hidden, Message& message);

// StepResults from another rank.
class ReceivedResults {
 public:
  // The spans last until the next call.
  StepResults load(Message& message);

 private:
  std::vector<int32_t> tokens_;
  std::vector<DraftOutcome> outcomes_;
  std::vector<TokenScore> sample_scores_;
  std::vector<TokenScore> prompt_scores_;
  std::vector<uint16_t> hidden_;
};

}  // namespace plait
