// Ops among the ranks of a group. Every rank calls them in the same order, with the same shapes.
//
// A transport promises no order of summation, so it only moves bytes. Sums are made by the ops on
// stacks, in rank order, whatever the size of a message.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/portable.h"
#include "base/tensor.h"

namespace plait {

// Its calls join a device's queue, and can be captured. Buffers are the device's, and apart.
class Transport {
 public:
  virtual ~Transport() = default;

  // `to` gets every rank's `bytes`, in rank order.
  virtual void all_gather(const void* from, void* to, size_t bytes) = 0;
  // Piece j of rank i's `from` becomes piece i of rank j's `to`. A piece has `bytes`.
  virtual void all_to_all(const void* from, void* to, size_t bytes) = 0;
  // Sends to the next rank and receives from the one before, in a ring. Either may be empty.
  virtual void shift(std::span<const std::byte> from, std::span<std::byte> to) = 0;
};

struct Group {
  int size = 1;
  int rank = 0;
  Transport* transport = nullptr;
};

// Tensors of one shape, at equal distances.
struct Stack {
  Tensor first;
  int count = 1;
  int64_t step_bytes = 0;

  // The equal ranges of columns that a tensor is cut into. The last may reach beyond it.
  static Stack of_columns(Tensor whole, int count, int cols) {
    whole.cols = cols;
    return {whole, count, cols * static_cast<int64_t>(size_of(whole.dtype))};
  }

  PLAIT_HOST_DEVICE Tensor operator[](int index) const {
    Tensor tensor = first;
    tensor.data = static_cast<std::byte*>(first.data) + index * step_bytes;
    return tensor;
  }
};

// to[i] = from[i]. Rows start on multiples of 4 bytes, and so do their ends.
struct CopyStackArgs {
  Stack from;
  Stack to;
  int last_cols = 0;  // Of the last tensor, which may be narrower.
};

// out = parts[0] + parts[1] + …, summed in FP32 in that order. With `accumulate`, out is added
// last. All have the activations' type and a multiple of 8 columns, and rows start on 16 bytes.
struct SumStackArgs {
  Stack parts;
  Tensor out;
  bool accumulate = false;
};

// Joins softmaxes over separate keys. For each head, with w_i = exp(log_masses[i]) and sums in
// order, out = Σ w_i · parts[i] / Σ w_i, or zero if no part has any mass.
struct MergeStackArgs {
  Stack parts;       // [rows, heads · head_dim], as SumStackArgs has them.
  Stack log_masses;  // F32 [rows, heads]
  Tensor gated_q;    // Or empty. Then out is multiplied by its gates, as in ops/attention.h.
  bool rounds = false;
  Tensor out;
};

// The rest are composed of those and a transport.

// As SumStackArgs, over every rank's part. Both tensors are dense.
struct AllReduceArgs {
  Group group;
  Tensor part;
  Tensor out;
  bool accumulate = false;
};

// Puts every rank's x side by side. Where `out` is narrower than that, the last is cut short.
struct AllGatherArgs {
  Group group;
  Tensor x;
  Tensor out;
};

// Each rank has attended for all the group's heads, over its own keys. Sends each head's result to
// the rank that owns the head, which merges them as in MergeStackArgs.
struct CombineArgs {
  Group group;
  Tensor parts;       // [rows, group.size · heads · head_dim]
  Tensor log_masses;  // F32 [rows, group.size · heads]
  Tensor gated_q;
  bool rounds = false;
  Tensor out;
};

// Transport::shift.
struct HandOverArgs {
  Group group;
  std::span<const std::byte> sent;
  std::span<std::byte> received;
};

}  // namespace plait
