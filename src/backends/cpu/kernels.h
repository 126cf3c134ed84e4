// The innermost loops, compiled from simd/ once for each instruction set. Everything that shares
// out work or walks a layout is compiled once, and calls these. BF16 values are uint16_t.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/norm.h"
#include "ops/weights.h"

namespace plait::cpu {

// Every product, attention's too, is of a tile by a panel.
//
// A panel is kPanelWidth outputs. In BF16 it is [depth / 2][kPanelWidth][2]: each 32-bit lane holds
// two inputs of one output. A lane sums its own output from the first input to the last, so no sum
// crosses lanes, and neither the rows in a tile nor the width of a vector can change a bit.
// A tile is a few rows, as [depth / step][rows][step]. The constants are those of the kernels that
// use vector registers, and TileKernel has each kernel's own.
inline constexpr int kPanelWidth = 32;
inline constexpr int kHalfPanel = kPanelWidth / 2;
inline constexpr int kTileStep = 8;
inline constexpr int kMaxTileRows = 12;

// Where input `k` of output `n` lies in a panel that is `width` outputs wide.
constexpr int64_t panel_index(int n, int k, int width = kPanelWidth) {
  return (int64_t{k / 2} * width + n) * 2 + k % 2;
}

// The most rows in any tile.
inline constexpr int kMaxMatrixRows = 32;
// How far ahead of a stream of weights to ask for it. The CPU's own prefetcher stops at each page.
inline constexpr int kStreamAheadBytes = 4096;
// Intel's cores wait for only a few requests of a program's at once, and for many more of their own
// prefetcher's. It begins on a page when the first lines are asked for, so that is done earlier
// yet.
inline constexpr int kMemoryPageBytes = 4096;
inline constexpr int kOpenAheadBytes = 3 * kMemoryPageBytes;
inline constexpr int kOpeningBytes = 256;
// A kernel may read this far past the end of a tile, though no result depends on it.
inline constexpr int kTileSlackBytes = 1024;

struct TileProduct {
  const std::byte* tile;
  int rows;
  const void* panel;
  int depth;            // A multiple of the kernel's step.
  float* sums;          // [rows, kPanelWidth], with room for a whole tile's. I32 for integers.
  bool resume = false;  // Goes on from what `sums` hold, to the same bits as one deeper product.
  bool cold = false;    // The panel is not in a cache yet.
};

// One way to multiply, and the layouts that it reads.
struct TileKernel {
  const char* name;  // For people.
  int rows;          // In a full tile.
  int step;
  int element_bytes;  // In a tile.
  int lane_inputs;    // Its panels are [depth / lane_inputs][kPanelWidth][lane_inputs].
  int cache_bytes;    // The weights that stay in the L2 cache while tiles pass.
  // Writes row `row` of a tile of `rows`, and zeros up to the next step. `depth` is a multiple
  // of 8.
  void (*pack_row)(const uint16_t* x, int depth, std::byte* tile, int rows, int row);
  void (*product)(const TileProduct& args);
};

// A panel whose weights are expanded for each use. Bytes are [depth][kPanelWidth], and nibbles
// [depth / 8][kPanelWidth][8]. With four bits, each group of inputs has a scale for each output, in
// BF16 for kInt4 and otherwise as stored, and then a byte for each zero. kFP8Tile has one scale for
// each group.
struct PackedPanel {
  WeightFormat format;
  const uint8_t* elements;
  const uint8_t* groups;
  int group_cols;
  int group_bytes;
  bool zeros;
};

// E4M3 elements and scales expand to values this much too small.
inline constexpr float kE4M3Shortfall = 0x1p8F;
// The inputs that one expansion covers fill at most this much of the L1 cache.
inline constexpr int kExpandedBytes = 16 << 10;
// INT8 inputs are x̂ plus this, since x86 multiplies unsigned by signed bytes.
inline constexpr int kInt8InputOffset = 128;

// What becomes of a panel's sums, once the bias is added.
enum class Finish : uint8_t {
  kStore,
  kAccumulate,
  kSquaredReLU,
  kSiLU,  // Of the first half of the panel, times the second half.
  kGELU,  // Likewise.
};

// One query's softmax over the keys so far.
struct RunningSoftmax {
  float peak;
  float total;  // Σ exp(score − peak)
};

// Consecutive rows of one value head. q and k are dense [rows, key_dim]; v is [rows, value_dim].
struct DeltaRows {
  int rows;
  int key_dim;
  int value_dim;
  const float* q;
  const float* k;
  const float* decay;  // [rows]
  const float* beta;   // [rows]
  float* v;            // Replaced by the outputs.
  float* state;
};

struct Kernels {
  const char* name;
  int tile_rows;  // That of `vectors`.

  // simd/product-inl.h, simd/integer-inl.h and simd/amx-inl.h

  // BF16 in vector registers. Its tiles hold BF16 where the CPU multiplies that, and else FP32.
  TileKernel vectors;
  TileKernel bf16;  // The fastest for BF16, which may be the same.
  TileKernel int8;
  // Those of `vectors`, for attention. A narrower panel is read up to kPanelWidth outputs all the
  // same; the extra sums mean nothing.
  void (*pack_row)(const uint16_t* x, int depth, std::byte* tile, int rows, int row);
  void (*product)(const std::byte* tile, int rows, const uint16_t* panel, int width, int depth,
                  float* sums);

  // simd/expand-inl.h. All take the tiles of `bf16`, and both ways give the same bits.

  int expanded_depth;  // Fills kExpandedBytes.
  // Writes `depth` inputs from `first` on, as a panel for `expanded_product`.
  void (*expand)(const PackedPanel& panel, int first, int depth, void* out);
  void (*expanded_product)(const TileProduct& args);
  // For tiles of up to `packed_rows`: expands in registers.
  int packed_rows;
  void (*packed_product)(const PackedPanel& panel, int first, int depth, const std::byte* tile,
                         int rows, float* sums);

  // simd/scaling-inl.h

  // Each returns the scale, and writes up to the next multiple of kHalfPanel. E4M3 values are
  // written as BF16, and integers with kInt8InputOffset.
  float (*quantize_e4m3)(const uint16_t* x, int count, const InputRule& rule, uint16_t* out);
  float (*quantize_int8)(const uint16_t* x, int count, const InputRule& rule, uint16_t* out);
  // In these two, null row scales are 1.
  // totals += row_scales[row] · half_scales[half of the panel] · sums
  void (*add_scaled)(const float* sums, int rows, const float* row_scales, const float* half_scales,
                     float* totals);
  // sums ← row_scales[row] · scales[n] · sums, which with `excess` are I32 and excess[n] too large.
  void (*scale_sums)(float* sums, int rows, const float* row_scales, const float* scales,
                     const int32_t* excess);
  // Rounds `count` results of each row into `out` from column `first`. `bias` is the whole
  // matrix's, or null.
  void (*finish)(const float* sums, const float* bias, Finish finish, const Tensor& out, int first,
                 int count);

  // simd/rows-inl.h

  void (*widen)(const uint16_t* x, int count, float* out);
  // out = BF16(x · scale), times sigmoid(gate) if there is one.
  void (*narrow)(const float* x, int count, float scale, const uint16_t* gate, uint16_t* out);
  // y = y · keep + x · scale
  void (*blend)(float* y, float keep, const float* x, float scale, int count);
  // y += x · scale
  void (*add_bf16)(float* y, const uint16_t* x, float scale, int count);
  void (*rms_norm)(const uint16_t* x, int count, Norm norm, uint16_t* out);
  // These two count NaN as −∞. The first returns an index, the second Σ exp(x − peak).
  int (*argmax)(const float* x, int count);
  double (*sum_exp)(const float* x, int count, float peak);
  // The first index from `first` on whose value is above `bar`, or else `count`.
  int (*find_above)(const float* x, int first, int count, float bar);
  // Reads whole multiples of 4096 bytes as fast as it can, and returns their XOR. Whether it
  // pays to open pages ahead depends on the CPU.
  uint32_t (*read_through)(const std::byte* data, size_t bytes, bool open_pages);

  // simd/mixers-inl.h

  // Normalises x in place if there are weights, then rotates it.
  void (*norm_rope)(float* x, int count, Norm norm, const float* cos, const float* sin, int pairs);
  // E4M3 to BF16, exactly, for whole pages.
  void (*widen_page)(const uint8_t* page, int count, uint16_t* out);
  // Takes in a page of scores, of which the first `visible` count. Writes kPageTokens unnormalised
  // probabilities, and returns the factor by which the earlier ones shrink.
  float (*softmax_page)(const float* scores, int visible, float scale, RunningSoftmax& softmax,
                        uint16_t* probabilities);
  // One row's `product` over any depth, which reads no value beyond it.
  void (*ragged_product)(const uint16_t* x, const uint16_t* panel, int width, int depth,
                         float* sums);
  // out[r] = BF16(SiLU(Σ_j weights[·][j] · inputs[r + j])), dense [rows, width]. Null inputs are 0.
  void (*convolve)(const uint16_t* const* inputs, int rows, const float* weights, int width,
                   float* out);
  // x ← x · scale / sqrt(Σx² + 1e-6)
  void (*unit_norm)(float* x, int count, float scale);
  void (*delta_rule)(const DeltaRows& args);
  // From and to BF16 or F16, which saturates. Counts are multiples of 8.
  void (*widen_state)(const uint16_t* state, DType dtype, int count, float* out);
  void (*narrow_state)(const float* state, DType dtype, int count, uint16_t* out);
  // out = BF16(rms_norm(x) ⊙ SiLU(z))
  void (*gated_norm)(const float* x, const uint16_t* z, int count, Norm norm, uint16_t* out);
};

// Those that this CPU can run, fastest first.
const std::vector<Kernels>& runnable_kernels();

}  // namespace plait::cpu
