// The core of the narrow kernels: a block streams strips of 16 stored rows through tensor cores.
//
// wgmma wants 64 rows, which would leave most multiprocessors without work. So its four warps take
// the same 16 rows over four consecutive blocks of K. The other operand has eight consecutive
// blocks of an input line, an octet, as its rows, and each warp keeps the column that matches its
// own block. The partial sums meet in shared memory, where they are added in order.
// Weights that have to be expanded come the same way, and each warp multiplies its own
// (expand.cuh).
//
// With so few warps, each instruction costs about five cycles, so the paths are kept short.
#pragma once

#include <type_traits>

#include "backends/cuda/matmul/expand.cuh"
#include "backends/cuda/matmul/quantize.cuh"
#include "backends/cuda/matmul/row_reader.cuh"
#include "backends/cuda/matmul/strip_layout.h"
#include "backends/cuda/ptx/pace.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace plait::cuda {

// Calls body(family) with a std::integral_constant.
template <typename Body>
void with_family(Family family, const Body& body) {
  using enum Family;
  if (family == kExpanded) return body(std::integral_constant<Family, kExpanded>{});
  if (family == kRowScaled) return body(std::integral_constant<Family, kRowScaled>{});
  body(std::integral_constant<Family, kBlockScaled>{});
}

// One block of K of one strip. Without elements, it is padding.
struct Piece {
  const std::byte* elements = nullptr;
  const float* scale = nullptr;

  template <Family kFamily>
  __device__ static Piece of(const PackedMatrix& matrix, int section, int strip, int block) {
    if (block >= matrix.blocks) return {};
    return {kFamily == Family::kExpanded && matrix.expanded
                ? matrix.piece(section, strip, block)
                : matrix.stored(section, strip * kStripRows) + block * kPanelBytes,
            matrix.scales_of(section, strip * kStripRows) + block};
  }
};

#if PLAIT_HOPPER

// For a block without work, in a kernel that lets the next one start only after its own wait. It
// stays until that one's blocks have their places (see StripLayout::launch).
__device__ __forceinline__ void keep_place() {
  constexpr uint32_t kLaunchCycles = 2000;
  wait_for_previous();
  allow_next();
  if (threadIdx.x == 0) spin_for(kLaunchCycles);
  __syncthreads();
}

// All threads of the block make every call but sum(). `piece_at(strip, block)` finds the weights.
template <Family kFamily, int kLines>
class StripStream {
 public:
  __device__ StripStream(const StripLayout& layout, const PackedMatrix& weight, int strips)
      : layout_(layout),
        weight_(weight),
        bytes_(kFamily != Family::kExpanded && weight.input.bytes()),
        strips_(strips),
        warp_(uniform_warp()) {
    if (lane() < layout.depth) {
      barrier_init(barrier(lane()), 2);
      if (threadIdx.x == 0) barrier_init(shared_address(&control().awake), 1);
      fence_async_proxy();
    }
    __syncthreads();
    advance(warp_ / 4);
  }

  __device__ StripLayout::Control& control() const {
    return *at<StripLayout::Control>(layout_.control);
  }

  // Asks for all scales, and for weights: as many as fit if `urgent`. Otherwise only the first, and
  // fill_and_wait() must follow.
  template <typename PieceAt>
  __device__ void start(PieceAt piece_at, bool urgent = false) {
    look_up(piece_at);
    fill(urgent ? StripLayout::kMaxDepth : warp_ < 4 ? 1 : 0);
    if (!has_block_scales()) return;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < strips_ * layout_.blocks(); i += kStripThreads) {
      const int strip = layout_.strip_of(i / 8);
      const Piece piece = piece_at(strip, i - strip * layout_.blocks());
      if (piece.elements == nullptr) continue;
      copy_word_async(shared_address(at<float>(layout_.weight_scales) + i), piece.scale);
    }
    commit_copies();
  }

  // Takes the place of wait_for_previous(). Memory serves requests in order, so asking for the
  // whole ring at once would hold up the kernels that still run. While they do, one warp waits for
  // them, and the two warpgroups take turns: each asks for more when the other has been served.
  // If the rows are `settled`, the wait is left to the kernel's end.
  __device__ void fill_and_wait(bool settled = false) {
    if (settled) return fill();
    const uint32_t awake = shared_address(&control().awake);
    while (warp_ > 0 && fetched_ < layout_.depth &&
           !__any_sync(kAllLanes, barrier_test(awake, 0))) {
      const uint32_t others = barrier(warp_ < 4 ? fetched_ - 1 : fetched_, warp_ ^ 4);
      if (__any_sync(kAllLanes, barrier_test(others, 0))) {
        fill(fetched_ + 1);
      } else {
        __nanosleep(40);
      }
    }
    fill();
    // Memory would idle while the lines are read, so one more turn is brought as far as L2.
    if (lane() / 2 == fetched_ && source_ != nullptr) bulk_prefetch(source_, piece_bytes());
    __syncwarp();
    wait_for_previous();
    if (threadIdx.x == 0) barrier_arrive(awake);
  }

  // Row i of the reader becomes line i. With `joined_blocks`, the rows make one line instead, of
  // which each takes that many blocks. coding_of(row) may differ from the weights' in scale and
  // zero.
  template <typename Reader, typename CodingOf>
  __device__ void read_lines(Reader& reader, int joined_blocks, CodingOf coding_of) const {
    const auto write = [&](int row, int col, uint4 values, float range) {
      const unsigned line = joined_blocks > 0 ? 0 : row;
      if (expands()) {
        col += row * joined_blocks * weight_.pieces.cols();
        *at<uint4>(layout_.operands + line * layout_.line_bytes + 2 * col) = values;
        return;
      }
      const unsigned byte = bytes_ ? col : 2 * col;
      const unsigned block = row * joined_blocks + byte / kBlockBytes;
      std::byte* to = at<std::byte>(layout_.operands + (block / 8 * kLines + line) * kOctetBytes) +
                      swizzle(block % 8, byte % kBlockBytes);
      if (bytes_) {
        const Quantized quantized =
            kByRow ? quantize_by_row(values, range, coding_of(row)) : quantize_groups(values);
        *reinterpret_cast<uint2*>(to) = quantized.bytes;
        if (byte % kBlockBytes == 0) line_scales(line)[block] = quantized.scale;
      } else {
        *reinterpret_cast<uint4*>(to) = values;
      }
    };
    reader.template read<kByRow>(at<float>(layout_.partials), write);
    fence_async_proxy();
    __syncthreads();
  }

  template <typename Reader>
  __device__ void read_lines(Reader& reader) const {
    read_lines(reader, 0, [&](int) { return weight_.input; });
  }

  // Multiplies the next round of strips, which starts at `first`, and makes them ready for sum().
  template <typename PieceAt>
  __device__ void multiply(int first, PieceAt piece_at) {
    first_ = first;
    const int end = min(first + layout_.round_strips, strips_);
    if constexpr (kFamily == Family::kExpanded) {
      if (expands()) multiply_expanded(end, piece_at);
    } else if constexpr (kByRow) {
      if (integers()) multiply_stored<int>(end, piece_at);
    }
    if (!expands() && !integers()) multiply_stored<float>(end, piece_at);
    wait_copies<0>();
    __syncthreads();
  }

  // What sum() needs for an output. It can be fetched long before.
  __device__ static RowFactor factor(const PackedMatrix& weight, int section, int col) {
    return kFamily == Family::kBlockScaled || col < 0 ? RowFactor{} : weight.factor(section, col);
  }

  // One output of the last round, over `count` blocks from `block`. Unless the weights are
  // expanded, that is a multiple of 4.
  __device__ float sum(int line, int strip, int row, int block, int count, RowFactor factor) const {
    const float* terms = partials(line, strip - first_, row) + block;
    const float* inputs = line_scales(line) + block;
    const float* weights = at<float>(layout_.weight_scales) + strip * layout_.blocks() + block;
    if (integers()) {
      int total = -factor.offset;
#pragma unroll 4
      for (int i = 0; i < count; i += 4) {
        const int4 four = *reinterpret_cast<const int4*>(terms + i);
        total += four.x + (i + 1 < count ? four.y : 0) + (i + 2 < count ? four.z : 0) +
                 (i + 3 < count ? four.w : 0);
      }
      return __int2float_rn(total) * (*inputs * factor.scale);
    }
    if (expands()) {
      float total = 0;
#pragma unroll 4
      for (int i = 0; i < count; ++i)
        total = fmaf(terms[i], has_block_scales() ? weights[i] : 1, total);
      return total * factor.scale;
    }
    if (!bytes_) return sum_terms<false>(terms, inputs, weights, count);
    const float total = sum_terms<true>(terms, inputs, weights, count);
    return kByRow ? total * factor.scale : total;
  }

 private:
  static constexpr bool kByRow = kFamily == Family::kRowScaled;
  static constexpr unsigned kLookedUp = kWarpSize / 2;
  static constexpr int kOctetBytes = StripLayout::kOctetBytes;

  __device__ bool expands() const { return kFamily == Family::kExpanded && weight_.expanded; }
  __device__ bool integers() const { return kByRow && weight_.input.type == Operand::kInt8; }
  __device__ bool has_block_scales() const {
    return kFamily == Family::kExpanded ? weight_.scales != nullptr : !kByRow && bytes_;
  }
  __device__ int piece_bytes() const {
    return kFamily == Family::kExpanded ? weight_.pieces.bytes : kPieceElementBytes;
  }

  template <typename Sum, typename PieceAt>
  __device__ void multiply_stored(int end, PieceAt piece_at) {
    const int own = warp_ % 4;
    // Column `own` of the first product and `own + 4` of the second are the warp's.
    const bool second = lane() % 4 >= 2;
    const bool keeps = lane() % 2 == own / 2;
    const bool odd = own % 2 == 1;
    const int strip_floats = kStripRows * layout_.row_floats();
    const int line_floats = layout_.round_strips * strip_floats;
    Sum* const own_partials =
        reinterpret_cast<Sum*>(partials(0, 0, lane() / 4)) + own + (second ? 4 : 0);

    Sum low[4 * kLines] = {};
    Sum high[4 * kLines] = {};
    while (strip_ < end) {
      const uint32_t weights = shared_address(slot_memory(slot_));
      const uint32_t inputs =
          shared_address(at<std::byte>(layout_.operands)) + octet_ * kLines * kOctetBytes;
      barrier_wait(barrier(slot_), parity_);
      if (std::is_integral_v<Sum> || bytes_) {
        multiply_two_blocks<true>(low, weights, inputs, high, weights + kPanelBytes, inputs);
      } else {
        multiply_two_blocks<false>(low, weights, inputs, high, weights + kPanelBytes, inputs);
      }
      refill(piece_at);

      Sum* to = own_partials + (strip_ - first_) * strip_floats + 8 * octet_;
#pragma unroll
      for (int i = 0; i < 2 * kLines; ++i) {
        const Sum from_low = odd ? low[2 * i + 1] : low[2 * i];
        const Sum from_high = odd ? high[2 * i + 1] : high[2 * i];
        if (keeps)
          to[i / 2 * line_floats + i % 2 * strip_floats / 2] = second ? from_high : from_low;
      }
      end_turn();
    }
  }

  template <typename PieceAt>
  __device__ void multiply_expanded(int end, PieceAt piece_at) {
    const int quad = lane() / 4;
    const int line = 2 * (lane() % 4);
    const std::byte* own_line =
        at<std::byte>(layout_.operands + quad % kLines * layout_.line_bytes + lane() % 4 * 16);
    while (strip_ < end) {
      barrier_wait(barrier(slot_), parity_);
#pragma unroll 1
      for (int piece = warp_ % 4; piece < min(8, layout_.used_blocks - 8 * octet_); piece += 4) {
        const int block = 8 * octet_ + piece;
        const auto* inputs =
            reinterpret_cast<const uint4*>(own_line + block * 2 * weight_.pieces.cols());
        float sums[1][1][4] = {};
        multiply_pieces(
            weight_.pieces, slot_memory(slot_) + piece * piece_bytes(),
            [&](int step, int) { return inputs[4 * step]; }, sums);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (line + i % 2 < kLines)
            partials(line + i % 2, strip_ - first_, quad + i / 2 * 8)[block] = sums[0][0][i];
        }
      }
      __syncwarp();
      refill(piece_at);
      end_turn();
    }
  }

  template <typename PieceAt>
  __device__ void refill(PieceAt piece_at) {
    if (fetched_ % kLookedUp == 0) look_up(piece_at);
    if (lane() / 2 == fetched_ % kLookedUp) fetch(slot_);
    __syncwarp();
    ++fetched_;
  }

  __device__ void end_turn() {
    advance(2);
    if (++slot_ == layout_.depth) {
      slot_ = 0;
      parity_ ^= 1;
    }
  }

  template <bool kScaled>
  __device__ static float sum_terms(const float* terms, const float* inputs, const float* weights,
                                    int count) {
    constexpr bool kWeighted = kScaled && !kByRow;
    float total = 0;
    int at = 0;
    const auto add_fours = [&]<int kFours>(std::integral_constant<int, kFours>) {
#pragma unroll 1
      for (; at + 4 * kFours <= count; at += 4 * kFours) {
#pragma unroll
        for (int i = 0; i < kFours; ++i) {
          const auto four = [&](const float* from) {
            return reinterpret_cast<const float4*>(from + at)[i];
          };
          const float4 term = four(terms);
          const float4 x = kScaled ? four(inputs) : float4{1, 1, 1, 1};
          const float4 w = kWeighted ? four(weights) : float4{1, 1, 1, 1};
          total = fmaf(term.y, x.y * w.y, fmaf(term.x, x.x * w.x, total));
          total = fmaf(term.w, x.w * w.w, fmaf(term.z, x.z * w.z, total));
        }
      }
    };
    add_fours(std::integral_constant<int, 4>{});
    add_fours(std::integral_constant<int, 1>{});
#pragma unroll 1
    for (; at < count; ++at) {
      total = fmaf(terms[at], (kScaled ? inputs[at] : 1) * (kWeighted ? weights[at] : 1), total);
    }
    return total;
  }

  // The two warpgroups take the octets of all strips in turn.
  __device__ void advance(int octets) {
    index_ += octets;
    strip_ = layout_.strip_of(index_);
    octet_ = index_ - strip_ * layout_.octets;
  }

  // Each lane finds one of the two pieces of one of the warp's next turns.
  template <typename PieceAt>
  __device__ void look_up(PieceAt piece_at) {
    const unsigned index = 2 * (fetched_ + lane() / 2) + warp_ / 4;
    const int strip = layout_.strip_of(index);
    const int block = (index - strip * layout_.octets) * 8 + lane() % 2 * 4 + warp_ % 4;
    source_ = strip < strips_ ? piece_at(strip, block).elements : nullptr;
  }

  __device__ void fill(int slots = StripLayout::kMaxDepth) {
    const int end = min(slots, layout_.depth);
    if (lane() / 2 >= fetched_ && lane() / 2 < end) fetch(lane() / 2);
    __syncwarp();
    fetched_ = end;
  }

  // Each warp fetches the rows that it multiplies, and so needs no other warp's leave to refill.
  __device__ void fetch(int slot) const {
    barrier_expect(barrier(slot), source_ != nullptr ? piece_bytes() : 0);
    if (source_ == nullptr) return;
    const uint32_t to =
        shared_address(slot_memory(slot)) + (lane() % 2 * 4 + warp_ % 4) * piece_bytes();
    bulk_load_once(to, source_, piece_bytes(), barrier(slot));
  }

  template <typename T>
  __device__ static T* at(int offset) {
    extern __shared__ __align__(1024) std::byte strip_memory[];
    return reinterpret_cast<T*>(strip_memory + offset);
  }

  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  // The warpgroup's eight pieces.
  __device__ std::byte* slot_memory(int slot) const {
    return at<std::byte>((2 * slot + warp_ / 4) * 8 * piece_bytes());
  }
  __device__ uint32_t barrier(int slot, int warp) const {
    return shared_address(&control().barriers[warp][slot]);
  }
  __device__ uint32_t barrier(int slot) const { return barrier(slot, warp_); }
  __device__ float* line_scales(int line) const {
    return at<float>(layout_.line_scales) + line * layout_.blocks();
  }
  __device__ float* partials(int line, int strip, int row) const {
    const int entry = line * layout_.round_strips + strip;
    return at<float>(layout_.partials) + (entry * kStripRows + row) * layout_.row_floats();
  }

  const StripLayout layout_;
  const PackedMatrix& weight_;
  const bool bytes_;  // Whether the lines are quantised.
  const int strips_;
  const unsigned warp_;
  const std::byte* source_ = nullptr;
  unsigned fetched_ = 0;  // Turns of this warp.
  int index_ = 0;
  int strip_ = 0;
  int octet_ = 0;
  int slot_ = 0;
  uint32_t parity_ = 0;
  int first_ = 0;
};

#endif

}  // namespace plait::cuda
