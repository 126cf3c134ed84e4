// Follows one sequence's output, and says how its next logits are to be changed.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "sampling/constraints.h"
#include "sampling/params.h"

namespace plait {

class Steerer {
 public:
  // The arguments have been validated.
  Steerer(const SamplingParams& params, Constraints constraints, std::vector<int32_t> stop_tokens,
          int prompt_length, int vocabulary);

  // For the next draw, in row `first`, and for those after each of `drafts`, in the next rows.
  // Every earlier draw must have been accepted.
  void describe(const SteeringTable& table, int first, std::span<const int32_t> drafts);
  // False if the token breaks the grammar, which then allowed none that the model could draw.
  bool accept(int32_t token);

 private:
  void describe(const SteeringRow& row);
  template <typename Piece>
  bool walk_on(const Piece& piece);
  std::optional<int32_t> forced_token();
  void describe_biases(const SteeringRow& row) const;
  void describe_mask(const SteeringRow& row);
  std::vector<int32_t> encode(std::string_view text) const;

  Steering penalties_;
  Constraints constraints_;
  std::vector<int32_t> stop_tokens_;
  size_t mask_words_;
  std::vector<int32_t> output_;

  std::optional<GrammarWalk> walk_;
  int walked_ = 0;  // The tokens and texts that it has accepted.
  ReasoningSplitter splitter_;
  std::optional<int32_t> opening_token_;  // Starts reasoning, where the grammar would start.
  int reasoning_tokens_ = 0;
  std::deque<int32_t> forced_;
};

}  // namespace plait
