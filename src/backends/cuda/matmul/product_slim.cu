// The product of a few prepared rows on Hopper, with the weights as wgmma's 64-row side.
// Work      A block streams one row of panels, or a gate's and then its up's, through a ring that
//           it starts to fill before the previous kernel ends. All blocks run at once, so they
//           share the memory's rate and end together, however few or many they are.
// Order     See product.h.
// Roofline  Memory: the weights once. The rows come from L2.
#include <algorithm>
#include <array>

#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/matmul/product.h"
#include "backends/cuda/ptx/wgmma.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = kWarpgroupSize + kWarpSize;  // The last warp fetches.
constexpr int kMaxStages = 6;
constexpr int kStageBlocks = 2;

struct SlimParams {
  PackedMatrix weight;
  Activations x;
  Output out;
  int rows;
  int stages;
  bool holds_next;
};

template <int kRows>
struct Stage {
  std::byte weights[kStageBlocks * kPanelBytes];
  std::byte x[kStageBlocks * kRows * kBlockBytes];
};

// After the stages, and before the weights' scales.
template <int kRows>
struct Control {
  float x_scales[kMaxStages][kStageBlocks * kRows];
  uint64_t full[kMaxStages];
  uint64_t empty[kMaxStages];
};

#if PLAIT_HOPPER

template <Operand kOperand, int kRows>
class Slim {
 public:
  __device__ Slim(const SlimParams& p, std::byte* memory)
      : p_(p),
        stages_(reinterpret_cast<Stage<kRows>*>(memory)),
        control_(*reinterpret_cast<Control<kRows>*>(stages_ + p.stages)),
        section_turns_(ceil_div(p.weight.blocks, kStageBlocks)) {
    if (threadIdx.x < p.stages) {
      barrier_init(full(threadIdx.x), 2);
      barrier_init(empty(threadIdx.x), kWarpgroupSize / kWarpSize);
      fence_async_proxy();
    }
    for (int i = threadIdx.x; kScaled && i < sections() * p.weight.blocks; i += kThreads) {
      const int section = i >= p.weight.blocks ? 1 : 0;
      weight_scales()[i] = p.weight.scales_of(section, first_row())[i - section * p.weight.blocks];
    }
    __syncthreads();
  }

  // By one thread.
  __device__ void fetch() const {
    const int turns = sections() * section_turns_;
    for (int turn = 0; turn < min(turns, p_.stages); ++turn) fetch_weights(turn, turn);
    wait_for_previous();
    allow_next();
    Cursor at{.parity = 1};
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn, at.advance(p_.stages)) {
      if (turn >= p_.stages) {
        barrier_wait(empty(at.stage), at.parity);
        fetch_weights(turn, at.stage);
      }
      fetch_rows(turn, at.stage);
    }
  }

  // By the warpgroup.
  __device__ void multiply() {
    int cols[2];
    RowFactor factors[2][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      cols[i] = shuffle_row(first_row() + threadIdx.x / kWarpSize * 16 + lane_id() / 4 + 8 * i);
      factors[0][i] = p_.weight.factor(0, cols[i]);
      factors[1][i] = p_.weight.factor(sections() - 1, cols[i]);
    }
    wait_for_previous();
    allow_next();
    // Loads at clamped places need no branch, so all are in flight together.
    uint16_t old[kSums] = {};
    float biases[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (p_.out.bias != nullptr) biases[i] = p_.out.bias[min(cols[i], p_.out.cols - 1)];
    }
    if (p_.out.accumulate) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        old[i] = __ldcg(
            place<uint16_t>(min(row_of(i), p_.rows - 1), min(cols[i / 2 % 2], p_.out.cols - 1)));
      }
    }

    float results[kSums];
    sum_section(0, factors[0], results);
    if (p_.weight.gated) {
      float ups[kSums];
      sum_section(1, factors[1], ups);
#pragma unroll
      for (int i = 0; i < kSums; ++i) results[i] = silu(results[i]) * ups[i];
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      results[i] = with_addends(p_.out, results[i], {biases[i / 2 % 2], old[i]});
    }
    if (p_.out.f32) {
      store(cols, [&](int i) { return results[i]; });
    } else {
      store(cols, [&](int i) { return to_bf16(results[i]); });
    }
  }

 private:
  static constexpr bool kScaled = kOperand == Operand::kFP8;
  static constexpr bool kIntegers = kOperand == Operand::kInt8;
  // A thread has two outputs, for two of every eight rows.
  static constexpr int kSums = kRows / 2;
  using Sum = std::conditional_t<kIntegers, int, float>;

  struct Cursor {
    int stage = 0;
    uint32_t parity = 0;

    __device__ void advance(int stages) {
      if (++stage < stages) return;
      stage = 0;
      parity ^= 1;
    }
  };

  __device__ static int first_row() { return blockIdx.x * kPanelRows; }
  __device__ static int row_of(int sum) { return sum / 4 * 8 + lane_id() % 4 * 2 + sum % 2; }
  __device__ int sections() const { return p_.weight.sections_per_matrix(); }
  __device__ uint32_t full(int stage) const { return shared_address(&control_.full[stage]); }
  __device__ uint32_t empty(int stage) const { return shared_address(&control_.empty[stage]); }
  __device__ float* weight_scales() const { return reinterpret_cast<float*>(&control_ + 1); }

  template <typename T>
  __device__ T* place(int row, int col) const {
    return static_cast<T*>(p_.out.data) + (row * static_cast<int>(p_.out.stride) + col);
  }

  template <typename Value>
  __device__ void store(const int (&cols)[2], Value value) const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int col = cols[i / 2 % 2];
      auto* to = place<decltype(value(i))>(row_of(i), col);
      if (row_of(i) < p_.rows && col < p_.out.cols) *to = value(i);
    }
  }

  __device__ int first_block(int turn) const {
    return kStageBlocks * (turn >= section_turns_ ? turn - section_turns_ : turn);
  }
  __device__ int blocks_from(int block) const {
    return min(kStageBlocks, p_.weight.blocks - block);
  }

  __device__ void fetch_weights(int turn, int stage) const {
    const int block = first_block(turn);
    const int bytes = blocks_from(block) * kPanelBytes;
    const std::byte* from = p_.weight.stored(turn >= section_turns_ ? 1 : 0, first_row());
    barrier_expect(full(stage), bytes);
    bulk_load_once(shared_address(stages_[stage].weights), from + block * kPanelBytes, bytes,
                   full(stage));
  }

  __device__ void fetch_rows(int turn, int stage) const {
    const int block = first_block(turn);
    const int bytes = blocks_from(block) * static_cast<int>(p_.x.block_stride);
    const int scale_bytes = kScaled ? blocks_from(block) * p_.x.scale_stride * sizeof(float) : 0;
    barrier_expect(full(stage), bytes + scale_bytes);
    bulk_load(shared_address(stages_[stage].x), p_.x.data + block * p_.x.block_stride, bytes,
              full(stage));
    if (kScaled) {
      bulk_load(shared_address(control_.x_scales[stage]), p_.x.scales + block * p_.x.scale_stride,
                scale_bytes, full(stage));
    }
  }

  __device__ void sum_section(int section, const RowFactor (&factors)[2], float (&results)[kSums]) {
    Sum sums[kSums] = {};
    Sum partials[kStageBlocks][kSums] = {};
    int first_own_row = row_of(0);
    asm volatile("" : "+r"(first_own_row));  // Or the loop would read the thread's number anew.
    float row_scales[kSums];
#pragma unroll
    for (int i = 0; kIntegers && i < kSums; ++i) {
      row_scales[i] = __ldcg(p_.x.scales + min(row_of(i), p_.rows - 1));
    }
#pragma unroll 1
    for (int block = 0; block < p_.weight.blocks; block += kStageBlocks, at_.advance(p_.stages)) {
      const uint32_t weights = shared_address(stages_[at_.stage].weights);
      const uint32_t x = shared_address(stages_[at_.stage].x);
      barrier_wait(full(at_.stage), at_.parity);
      start_two_blocks<kOperand != Operand::kBF16>(partials[0], weights, x, partials[1],
                                                   weights + kPanelBytes, x + p_.x.block_stride);
      float scales[kStageBlocks][kSums];
#pragma unroll
      for (int j = 0; kScaled && j < kStageBlocks; ++j) {
        const float* x_scales =
            control_.x_scales[at_.stage] + j * p_.x.scale_stride + first_own_row;
        const float scale =
            weight_scales()[section * p_.weight.blocks + min(block + j, p_.weight.blocks - 1)];
#pragma unroll
        for (int i = 0; i < kSums; ++i) scales[j][i] = x_scales[i / 4 * 8 + i % 2] * scale;
      }
      end_two_blocks(partials[0], partials[1]);
      __syncwarp();
      if (elected()) barrier_arrive(empty(at_.stage));
#pragma unroll
      for (int j = 0; j < kStageBlocks; ++j) {
        if (block + j == p_.weight.blocks) break;
#pragma unroll
        for (int i = 0; i < kSums; ++i) {
          if constexpr (kScaled) {
            sums[i] = fmaf(partials[j][i], scales[j][i], sums[i]);
          } else {
            sums[i] += partials[j][i];
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const RowFactor factor = factors[i / 2 % 2];
      if constexpr (kIntegers) {
        results[i] = __int2float_rn(sums[i] - factor.offset) * (row_scales[i] * factor.scale);
      } else {
        results[i] = sums[i] * factor.scale;
      }
    }
  }

  const SlimParams& p_;
  Stage<kRows>* stages_;
  Control<kRows>& control_;
  int section_turns_;
  Cursor at_;
};

#endif

template <Operand kOperand, int kRows>
__global__ void __launch_bounds__(kThreads, 3) slim_kernel(const __grid_constant__ SlimParams p) {
#if PLAIT_HOPPER
  extern __shared__ __align__(1024) std::byte slim_memory[];
  if (!p.holds_next) allow_next();
  Slim<kOperand, kRows> slim(p, slim_memory);
  if (uniform_warp() < kWarpgroupSize / kWarpSize) {
    slim.multiply();
  } else if (elected()) {
    slim.fetch();
  }
#endif
}

// The blocks on a multiprocessor leave half of its memory to the next kernel, but no ring is under
// about 64 KiB, and three blocks always fit.
template <int kRows>
void launch(Queue& queue, const Product& product) {
  const PackedMatrix& weight = product.weight;
  const int blocks = ceil_div(weight.rows, kPanelRows);
  const int sections = weight.sections_per_matrix();
  const int rest_bytes = sizeof(Control<kRows>) + sizeof(float) * sections * weight.blocks;
  const int budget =
      static_cast<int>(queue.max_shared_bytes()) * 15 / 32 / ceil_div(blocks, queue.sm_count());
  const int stages = std::clamp<int>((budget - rest_bytes) / static_cast<int>(sizeof(Stage<kRows>)),
                                     kRows == 8 ? 4 : 3, kMaxStages);
  constexpr std::array kKernels{slim_kernel<Operand::kBF16, kRows>,
                                slim_kernel<Operand::kFP8, kRows>,
                                slim_kernel<Operand::kInt8, kRows>};
  queue.launch(
      kKernels.at(static_cast<size_t>(weight.input.type)),
      {.grid = dim3(blocks),
       .threads = kThreads,
       .shared_bytes = stages * sizeof(Stage<kRows>) + rest_bytes},
      SlimParams{weight, product.x, product.out, product.rows, stages, product.holds_next});
}

}  // namespace

void multiply_slim(Queue& queue, const Product& product, TileShape tile) {
  PLAIT_CHECK(product.x.swizzled && product.x.block_stride <= tile.rows * kBlockBytes);
  if (tile.rows == 8) return launch<8>(queue, product);
  if (tile.rows == 16) return launch<16>(queue, product);
  launch<kSlimRows>(queue, product);
}

}  // namespace plait::cuda
