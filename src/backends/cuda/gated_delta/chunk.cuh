// The chunked form of Gated DeltaNet, for prompts.
//
// A chunk is the 64 rows of one page. K, Q and V are its conv outputs, not normalised: they are
// BF16 already, so the norms' factors κ and ρ go into FP32 coefficients and round nothing again.
// With G the running sum of g, and M[i][j] = exp(G[i] − G[j]) for j ≤ i, else 0:
//
//   T  = (I + strictly lower part of diag(βκ) · (K·Kᵀ ⊙ M) · diag(κ))⁻¹ · diag(β)
//   P  = diag(ρ) · (Q·Kᵀ ⊙ M) · diag(κ)
//   U  = T · (V − diag(κ·e^G) · K·S)
//   O  = diag(ρ·e^G) · Q·S + P·U
//   S' = e^G[63] · S + Kᵀ · diag(κ·e^(G[63] − G)) · U
//
// `prepare` computes, for all chunks at once, what does not depend on S. `scan` does the rest, a
// chunk after another. Rows past a prompt's end have β = g = 0, and so change nothing.
#pragma once

#include "backends/cuda/gated_delta/layer.cuh"
#include "backends/cuda/gated_delta/tile.cuh"

namespace plait::cuda::delta {

inline constexpr int kChunkRows = kPageTokens;
static_assert(kChunkRows == kTileRows);

// What `prepare` leaves for `scan`, as it will lie in shared memory.
template <int kKeyDim>
struct KeyRecord {
  Tile<kKeyDim> k, q;
};

struct alignas(kTileAlignment) Mixing {
  Tile<kChunkRows> t, p;
  float read[kChunkRows];   // κ·e^G
  float query[kChunkRows];  // ρ·e^G
  float write[kChunkRows];  // κ·e^(G[63] − G)
  float decay;              // e^G[63]
};

// The chunks that one pair of launches handles.
inline constexpr int kSegmentChunks = 32;

// Consecutive rows of one prompt.
struct Span {
  int32_t slot;
  int32_t position;
  int32_t first_row;
  int32_t rows;
};

// Each array is [chunks, heads].
struct Records {
  void* keys;    // KeyRecord
  void* values;  // Tile
  Mixing* mixings;
};

struct PrepareParams {
  Layer layer;
  Records records;
  // Whether the kernel before is the scan of the segment before, which this one runs beside.
  bool beside_scan;
  struct Chunk {
    Span span;
    bool follows_window;  // The inputs before it came in an earlier step.
    int32_t snapshot;     // The slot that takes the state after it, or kNoSnapshot.
  } chunks[kSegmentChunks];
};

struct ScanParams {
  Layer layer;
  Records records;
  struct Run {
    Span span;
    int32_t first_chunk;
  } runs[kSegmentChunks];
  int32_t snapshots[kSegmentChunks];  // By chunk.
};

void prepare(Queue& queue, const PrepareParams& params, int chunks);
void scan(Queue& queue, const ScanParams& params, int runs);

}  // namespace plait::cuda::delta
