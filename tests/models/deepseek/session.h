// One sequence of known tokens through a model on a host back end, without an engine.
#pragma once

#include <vector>

#include "models/deepseek/table.h"
#include "models/model.h"

namespace plait::test {

class Session {
 public:
  Session(Backend& backend, const Model& model, std::vector<int32_t> tokens);

  int length() const { return length_; }

  // Each runs the next rows, and returns their logits.
  Table prompt(int rows);
  Table generate(int rows);
  // The upper layers get only the last `reached` rows. Returns the last one's logits.
  Row prompt_end(int rows, int reached);
  // Runs the next token and its drafts, none of which is accepted. Returns the drafts.
  Row verify(int drafts);

 private:
  Table run();

  Backend& backend_;
  const Model& model_;
  StepWriter writer_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> history_;
  std::vector<int32_t> block_ids_;
  Buffer arena_;
  SamplerSettings settings_;
  int32_t length_ = 0;
  int32_t accepted_ = 0;
  SlotTables slots_;
};

}  // namespace plait::test
