// The shared memory of a narrow kernel's block (strips.cuh).
#pragma once

#include <optional>

#include "backends/cuda/queue.h"
#include "backends/cuda/weights/packed.h"

namespace plait::cuda {

inline constexpr int kStripWarps = 8;
inline constexpr int kStripThreads = 32 * kStripWarps;

// Strips that cover a section's rows, which are shuffled among 32.
PLAIT_HOST_DEVICE inline int strip_count(int rows) {
  return round_up(rows, kShuffledRows) / kStripRows;
}

// The ring of weights comes first, then what the offsets name.
struct StripLayout {
  static constexpr int kOctetBytes = 8 * kBlockBytes;
  static constexpr int kSlotPieces = 16;
  static constexpr int kMaxDepth = 3;

  struct Control {
    uint64_t barriers[kStripWarps][kMaxDepth];  // NOLINT(modernize-avoid-c-arrays)
    alignas(16) uint64_t awake;                 // A barrier: the previous kernel has ended.
    int32_t experts[16];                        // NOLINT(modernize-avoid-c-arrays)
    float expert_weights[16];                   // NOLINT(modernize-avoid-c-arrays)
  };

  struct Work {
    const PackedMatrix& weight;
    int blocks = 0;  // Along K.
    int strips = 0;
    int together = 1;  // Strips that must share a round: 2 for gate and up.
    int lines = 1;
  };

  // Nothing if the work does not fit.
  static std::optional<StripLayout> fit(const Queue& queue, const Work& work);

  // Blocks go wherever there is room first, and two of one kernel on a multiprocessor take nearly
  // twice as long. So every launch has a block for each multiprocessor, of a size that fits twice,
  // and those without work wait too. Each block then takes the place of one that has just ended.
  static Launch launch(const Queue& queue, int blocks, int bytes);

  PLAIT_HOST_DEVICE int blocks() const { return 8 * octets; }
  // For an octet among those of all strips.
  PLAIT_HOST_DEVICE int strip_of(unsigned octet) const {
    return static_cast<int>(uint64_t{2 * octet} * octets_inverse >> 32);
  }
  // Padded, so that the rows of partial sums start in different banks.
  PLAIT_HOST_DEVICE int row_floats() const { return blocks() + 4; }

  int used_blocks = 0;
  int line_bytes = 0;  // For expanded weights, whose lines are plain rows.
  int octets = 0;
  uint32_t octets_inverse = 0;  // ⌈2³¹ / octets⌉
  int depth = 0;
  int round_strips = 0;  // Whose partial sums are held at once. A thread then has one output.
  int operands = 0;
  int control = 0;
  int line_scales = 0;
  int weight_scales = 0;
  int partials = 0;
  int bytes = 0;
};

}  // namespace plait::cuda
