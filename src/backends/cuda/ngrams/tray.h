// Engram's rows, gathered from the host's tables.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/ngrams.h"

namespace plait::cuda {

// One table's entries for a step's rows, in the host's layout.
struct Tray {
  std::byte* entries = nullptr;
  int pitch = 0;

  static int pitch_of(const NgramLookup& lookup) { return round_up(lookup.format().bytes(), 16); }
  PLAIT_HOST_DEVICE std::byte* entry(int row) const { return entries + int64_t{row} * pitch; }
};

// One thread's. A row that is not in memory costs a read of the disk, and faults would make those
// one at a time. Asking ahead costs a system call for each row, so it is done only while there are
// such reads.
class Gatherer {
 public:
  // `tokens` is [rows, kMostNgramTokens].
  void gather(const NgramLookup& lookup, int table, const int32_t* tokens, const Tray& tray,
              int first, int end) const;
  // Learns whether the thread has read the disk since the last call.
  void look_back();

 private:
  bool cold_ = false;
  int64_t reads_ = 0;
};

}  // namespace plait::cuda
