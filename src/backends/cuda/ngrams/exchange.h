// The device's side of the feeders.
#pragma once

#include "backends/cuda/ngrams/tray.h"
#include "backends/cuda/queue.h"

namespace plait::cuda {

// In pinned memory. Progress is counted in tables, through all requests.
struct Mailbox {
  // Written by the device.
  const NgramLookup* lookup = nullptr;
  int32_t rows = 0;
  uint32_t asked = 0;
  // Written by the host.
  alignas(128) uint32_t answered = 0;
};

struct AskParams {
  Batch batch;
  int rows = 0;  // Generating ones.
  const NgramLookup* lookup = nullptr;
  int order = 0;
  int tables = 0;
  Mailbox* mailbox = nullptr;
  uint32_t* asked = nullptr;
  int32_t* tokens = nullptr;  // [rows, kMostNgramTokens], pinned.
};

struct AwaitParams {
  const Mailbox* mailbox = nullptr;
  const uint32_t* asked = nullptr;
  int later_tables = 0;  // Which may still be unanswered.
};

struct TakeParams {
  Tray tray;
  Tensor out;
  bool rounds = false;
};

void ask_for_rows(Queue& queue, const AskParams& params);
void await_rows(Queue& queue, const AwaitParams& params);
void take_rows(Queue& queue, const TakeParams& params);

}  // namespace plait::cuda
