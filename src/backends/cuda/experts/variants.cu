#include "backends/cuda/experts/variants.h"
#include "backends/cuda/ptx/common.cuh"

namespace plait::cuda {
namespace {

constexpr int kThreads = 256;

template <typename T>
struct Table {
  T* data;
  int64_t stride;

  explicit Table(const Tensor& tensor) : data(tensor.row<T>()), stride(tensor.stride) {}
  __device__ T* operator[](int row) const { return data + row * stride; }
};

struct WeightParams {
  Table<uint16_t> x;
  Table<float> weights;
  Table<uint16_t> out;
  int width;
  int slots;
};

__global__ void weight_kernel(const WeightParams p) {
  allow_next();
  wait_for_previous();
  const int row = blockIdx.x / p.slots;
  const float weight = p.weights[row][blockIdx.x % p.slots];
  for (int col = threadIdx.x; col < p.width; col += kThreads) {
    p.out[blockIdx.x][col] = to_bf16(weight * bf16_low(p.x[row][col]));
  }
}

struct FinishParams {
  Table<float> sums;
  Table<int32_t> ids;
  Table<uint16_t> out;
  const float* bias;
  int width;
  int first_up;  // Or 0, if not gated.
  int slots;
  int top_k;
  bool shared;
  bool activates;
  ExpertActivation activation;
  ExpertRange held;
};

__global__ void finish_kernel(const FinishParams p) {
  allow_next();
  wait_for_previous();
  const int slot = blockIdx.x % p.slots;
  if (p.shared != (slot == p.top_k)) return;
  const int id = p.shared ? 0 : p.ids[blockIdx.x / p.slots][slot];
  if (!p.held.holds(id)) return;
  const int64_t expert = id - p.held.first;
  const int sections = p.first_up > 0 ? 2 : 1;
  for (int col = threadIdx.x; col < p.width; col += kThreads) {
    const auto sum = [&](int section) {
      return p.sums[blockIdx.x][section * p.first_up + col] +
             (p.bias != nullptr ? p.bias[(expert * sections + section) * p.width + col] : 0);
    };
    float y = sum(0);
    if (p.activates && p.activation == ExpertActivation::kSquaredReLU) {
      y = y > 0 ? y * y : 0;
    } else if (p.activates) {
      y = (p.activation == ExpertActivation::kGELU ? y * normcdff(y) : silu(y)) * sum(1);
    }
    p.out[blockIdx.x][col] = to_bf16(y);
  }
}

}  // namespace

void weight_inputs(Queue& queue, const Tensor& x, const Tensor& weights, const Tensor& out) {
  queue.launch(weight_kernel, {.grid = dim3(out.rows), .threads = kThreads},
               WeightParams{Table<uint16_t>(x), Table<float>(weights), Table<uint16_t>(out), x.cols,
                            weights.cols});
}

void finish_slots(Queue& queue, const Finishing& f) {
  if (f.ids.rows == 0) return;
  const bool gated = f.activation && f.activation != ExpertActivation::kSquaredReLU;
  queue.launch(finish_kernel, {.grid = dim3(f.out.rows), .threads = kThreads},
               FinishParams{.sums = Table<float>(f.sums),
                            .ids = Table<int32_t>(f.ids),
                            .out = Table<uint16_t>(f.out),
                            .bias = f.bias,
                            .width = f.out.cols,
                            .first_up = gated ? f.sums.cols / 2 : 0,
                            .slots = f.out.rows / f.ids.rows,
                            .top_k = f.ids.cols,
                            .shared = f.shared,
                            .activates = f.activation.has_value(),
                            .activation = f.activation.value_or(ExpertActivation::kSiLU),
                            .held = f.held});
}

}  // namespace plait::cuda
