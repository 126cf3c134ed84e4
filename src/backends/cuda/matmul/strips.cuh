// The core of the narrow kernels: a block streams strips of 16 stored rows through the tensor
// cores.
//
// wgmma wants 64 rows, which would leave most multiprocessors without work. So its four warps take
// the same 16 rows over four consecutive blocks of K. The other operand has those four blocks of
// two input lines as its eight rows, and each warp keeps the two columns that match its own block.
// The partial sums meet in shared memory, where they are added in order.
#pragma once

#include <algorithm>
#include <optional>

#include "backends/cuda/matmul/quantize.cuh"
#include "backends/cuda/matmul/row_reader.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/queue.h"
#include "backends/cuda/weights/packed.h"

namespace plait::cuda {

inline constexpr int kStripRows = 16;
inline constexpr int kStripWarps = 16;
inline constexpr int kStripThreads = kStripWarps * kWarpSize;

// A block's shared memory: the ring of weights, then what these offsets name.
struct StripLayout {
  static constexpr int kPieceBytes = kStripRows * kBlockBytes;
  static constexpr int kRingBytes = kStripWarps * kPieceBytes;  // For each unit of depth.
  static constexpr int kOperandBytes = 8 * kBlockBytes;
  static constexpr int kMaxDepth = 3;
  static constexpr int kPartialFloats = kStripRows + 1;  // The sums, then their scale.

  int blocks;
  int quads;  // Fours of blocks.
  int depth;
  int operands;
  int control;
  int line_scales;
  int partials;
  int bytes;

  struct Control {
    uint64_t barriers[kStripWarps][kMaxDepth];
    float scales[kStripWarps][kMaxDepth];
    int32_t experts[kWarpSize];
    float expert_weights[kWarpSize];
  };

  // For `strips` in all and `lines` of input, with `entries` products of the two held at a time.
  static std::optional<StripLayout> fit(const Queue& queue, int blocks, int strips, int lines,
                                        int entries) {
    StripLayout layout{.blocks = blocks, .quads = ceil_div(blocks, 4)};
    const auto place = [&](int depth) {
      layout.depth = depth;
      layout.operands = depth * kRingBytes;
      layout.control = layout.operands + ceil_div(lines, 2) * layout.quads * kOperandBytes;
      layout.line_scales = layout.control + sizeof(Control);
      layout.partials = layout.line_scales + sizeof(float) * lines * 4 * layout.quads;
      layout.bytes = layout.partials + sizeof(float) * entries * blocks * kPartialFloats;
      return static_cast<size_t>(layout.bytes);
    };
    // With at most half of the memory, the next kernel can start its own fetches beside this one.
    const size_t half = queue.max_shared_bytes() / 2 - 512;
    const int wanted = std::min(kMaxDepth, ceil_div(strips * layout.quads, 4));
    if (place(wanted) <= half || place(std::min(wanted, 2)) <= queue.max_shared_bytes())
      return layout;
    return std::nullopt;
  }
};

struct Strip {
  const std::byte* elements;
  const float* scales;

  __device__ static Strip of(const PackedMatrix& matrix, int section, int index) {
    return {matrix.stored(section, index * kStripRows),
            matrix.scales_of(section, index * kStripRows)};
  }
};

// Strips that cover a section's rows, which are shuffled among 32.
PLAIT_HOST_DEVICE inline int strip_count(int rows) {
  return round_up(rows, kShuffledRows) / kStripRows;
}

#if PLAIT_HOPPER

// All threads of the block make every call. `strip_at(i)` gives strip i of the block's `strips`.
class StripStream {
 public:
  __device__ StripStream(const StripLayout& layout, bool fp8, int strips)
      : layout_(layout),
        fp8_(fp8),
        strips_(strips),
        warp_(__shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0)) {
    if (lane() < layout.depth) {
      barrier_init(barrier(lane()), 2);
      fence_async_proxy();
    }
    __syncwarp();
    step(fetched_, warp_ / 4);
    used_ = fetched_;
  }

  __device__ StripLayout::Control& control() const {
    return *at<StripLayout::Control>(layout_.control);
  }

  template <typename StripAt>
  __device__ void start(StripAt strip_at) {
    for (int slot = 0; slot < layout_.depth; ++slot) fetch(slot, strip_at);
  }

  // Row i of the reader becomes line i.
  template <typename Reader>
  __device__ void read_lines(const Reader& reader) const {
    reader.read(at<float>(layout_.partials), [&](int line, int col, uint4 values) {
      const int byte = fp8_ ? col : 2 * col;
      const int block = byte / kBlockBytes;
      std::byte* to = at<std::byte>(operand(line / 2, block / 4)) +
                      swizzle(block % 4 * 2 + line % 2, byte % kBlockBytes);
      if (fp8_) {
        const Quantized quantized = quantize_groups(values);
        *reinterpret_cast<uint2*>(to) = quantized.bytes;
        if (byte % kBlockBytes == 0) line_scale(line, block) = quantized.scale;
      } else {
        *reinterpret_cast<uint4*>(to) = values;
      }
    });
    fence_async_proxy();
    __syncthreads();
  }

  // Multiplies strips [first, end) by lines [0, lines), or with kOwnLine strip i by line i alone.
  // Entry (strip − first) · lines + line is then ready for sum().
  template <bool kOwnLine, typename StripAt>
  __device__ void multiply(int first, int end, int lines, StripAt strip_at) {
    const int own = warp_ % 4;
    while (used_.strip < end) {
      const int block = 4 * used_.quad + own;
      const int first_line = kOwnLine ? used_.strip : 0;
      const uint32_t weights = shared_address(piece(slot_, warp_ - own));
      barrier_wait(barrier(slot_), parity_);
      const float weight_scale = control().scales[warp_][slot_];

      for (int pair = first_line / 2; 2 * pair < first_line + lines; ++pair) {
        float partials[4] = {};
        const uint32_t inputs = shared_address(at<std::byte>(operand(pair, used_.quad)));
        if (fp8_) {
          multiply_block<true>(partials, weights, inputs);
        } else {
          multiply_block<false>(partials, weights, inputs);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int line = 2 * pair + i - first_line;
          if (lane() % 4 != own || block >= layout_.blocks || line < 0 || line >= lines) continue;
          float* to = partial((used_.strip - first) * lines + line, block);
          to[lane() / 4] = partials[i];
          to[lane() / 4 + 8] = partials[2 + i];
          if (lane() == own)
            to[kStripRows] = fp8_ ? line_scale(2 * pair + i, block) * weight_scale : 1;
        }
      }
      __syncwarp();
      fetch(slot_, strip_at);
      step(used_, 4);
      if (++slot_ == layout_.depth) {
        slot_ = 0;
        parity_ ^= 1;
      }
    }
    __syncthreads();
  }

  // For any one thread.
  __device__ float sum(int entry, int row) const {
    const float* from = partial(entry, 0);
    float total = 0;
#pragma unroll 8
    for (int block = 0; block < layout_.blocks; ++block, from += StripLayout::kPartialFloats) {
      total = fmaf(from[row], from[kStripRows], total);
    }
    return total;
  }

 private:
  // The warpgroups take the quads of all strips in turn.
  struct Cursor {
    int strip = 0;
    int quad = 0;
  };

  __device__ void step(Cursor& cursor, int quads) const {
    for (cursor.quad += quads; cursor.quad >= layout_.quads; cursor.quad -= layout_.quads)
      ++cursor.strip;
  }

  // Each warp fetches the rows that it multiplies, and so needs no other warp's leave to refill.
  template <typename StripAt>
  __device__ void fetch(int slot, StripAt strip_at) {
    if (fetched_.strip >= strips_) return;
    if (lane() == 0) {
      const int block = 4 * fetched_.quad + warp_ % 4;
      const bool inside = block < layout_.blocks;
      barrier_expect(barrier(slot), inside ? StripLayout::kPieceBytes : 0);
      if (inside) {
        const Strip strip = strip_at(fetched_.strip);
        bulk_load_once(shared_address(piece(slot, warp_)), strip.elements + block * kPanelBytes,
                       StripLayout::kPieceBytes, barrier(slot));
        if (fp8_)
          copy_word_async(shared_address(&control().scales[warp_][slot]), strip.scales + block);
      }
      barrier_arrive_after_copies(barrier(slot));
    }
    __syncwarp();
    step(fetched_, 4);
  }

  template <typename T>
  __device__ static T* at(int offset) {
    extern __shared__ __align__(1024) std::byte strip_memory[];
    return reinterpret_cast<T*>(strip_memory + offset);
  }

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static std::byte* piece(int slot, int warp) {
    return at<std::byte>(slot * StripLayout::kRingBytes + warp * StripLayout::kPieceBytes);
  }
  __device__ uint32_t barrier(int slot) const {
    return shared_address(&control().barriers[warp_][slot]);
  }
  __device__ int operand(int pair, int quad) const {
    return layout_.operands + (pair * layout_.quads + quad) * StripLayout::kOperandBytes;
  }
  __device__ float& line_scale(int line, int block) const {
    return at<float>(layout_.line_scales)[line * 4 * layout_.quads + block];
  }
  __device__ float* partial(int entry, int block) const {
    return at<float>(layout_.partials) +
           (entry * layout_.blocks + block) * StripLayout::kPartialFloats;
  }

  const StripLayout& layout_;
  bool fp8_;
  int strips_;
  int warp_;
  Cursor fetched_;
  Cursor used_;
  int slot_ = 0;
  uint32_t parity_ = 0;
};

#endif

}  // namespace plait::cuda
