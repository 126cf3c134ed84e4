// The device's side of the feeder.
#pragma once

#include "backends/cuda/ngrams/feeder.h"

namespace plait::cuda {

struct AskParams {
  Batch batch;
  int rows = 0;  // Generating ones.
  const NgramLookup* lookup = nullptr;
  int order = 0;
  int tables = 0;
  uint32_t prompt_step = 0;  // 0 without prompts.
  Mailbox* mailbox = nullptr;
  uint32_t* asked = nullptr;
  int32_t* tokens = nullptr;  // [rows, kMostNgramTokens], pinned.
};

struct TakeParams {
  int table = 0;
  Tray tray;
  // The table is there once `progress` has reached `target`, plus `*base` unless that is null.
  const uint32_t* progress = nullptr;
  const uint32_t* base = nullptr;
  uint32_t target = 0;
  Tensor out;
  bool rounds = false;
};

void ask_for_rows(Queue& queue, const AskParams& params);
void take_rows(Queue& queue, const TakeParams& params);

}  // namespace plait::cuda
