// The innermost loops, compiled from simd/ once for each instruction set. Everything that shares
// out work or walks a layout is compiled once, and calls these. BF16 values are uint16_t.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/norm.h"

namespace plait::cpu {

// Every product, attention's too, is of a tile by a panel.
//
// A panel is kPanelWidth outputs, as [depth / 2][kPanelWidth][2]: each 32-bit lane holds two BF16
// inputs of one output. A lane sums its own output from the first pair to the last, so no sum
// crosses lanes, and neither the rows in a tile nor the width of a vector can change a bit.
// A tile is up to Kernels::tile_rows rows, as [depth / kTileStep][rows][kTileStep].
inline constexpr int kPanelWidth = 32;
inline constexpr int kHalfPanel = kPanelWidth / 2;
inline constexpr int kTileStep = 8;
inline constexpr int kMaxTileRows = 12;

// Where input `k` of output `n` lies in a panel that is `width` outputs wide.
constexpr int64_t panel_index(int n, int k, int width = kPanelWidth) {
  return (int64_t{k / 2} * width + n) * 2 + k % 2;
}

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
  int tile_rows;
  int tile_element_bytes;  // Tiles hold BF16 where the CPU multiplies it, and otherwise FP32.

  // simd/product-inl.h. Depths are multiples of kTileStep, and sums are [rows, kPanelWidth].

  // Writes row `row` of a tile of `rows`.
  void (*pack_row)(const uint16_t* x, int depth, std::byte* tile, int rows, int row);
  // A narrower panel is read up to kPanelWidth outputs all the same; the extra sums mean nothing.
  void (*product)(const std::byte* tile, int rows, const uint16_t* panel, int width, int depth,
                  float* sums);
  // E4M3 to BF16, for weights and for one group of activations, whose scale is returned. Each is
  // off by a power of two, and the two cancel in a product.
  void (*widen_e4m3)(const uint8_t* weights, int count, uint16_t* out);
  float (*quantize)(const uint16_t* x, int count, uint16_t* out);
  // totals += row_scales[row] · half_scales[half of the panel] · sums
  void (*add_scaled)(const float* sums, int rows, const float* row_scales, const float* half_scales,
                     float* totals);
  // Rounds the first `count` sums of each row, plus `bias` if any, into `out` from column `first`.
  void (*store_sums)(const float* sums, const float* bias, bool accumulate, const Tensor& out,
                     int first, int count);
  // Likewise SiLU(first half) · second half.
  void (*store_gated)(const float* sums, const Tensor& out, int first, int count);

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
  // Reads whole multiples of 4096 bytes as fast as it can, and returns their XOR.
  uint32_t (*read_through)(const std::byte* data, size_t bytes);

  // simd/mixers-inl.h

  // Normalises x in place if there are weights, then rotates it.
  void (*norm_rope)(float* x, int count, Norm norm, const float* cos, const float* sin, int pairs);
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
  // out = BF16(rms_norm(x) ⊙ SiLU(z))
  void (*gated_norm)(const float* x, const uint16_t* z, int count, Norm norm, uint16_t* out);
};

// Those that this CPU can run, fastest first.
std::vector<const Kernels*> runnable_kernels();

}  // namespace plait::cpu
