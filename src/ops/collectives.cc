#include "ops/backend.h"

namespace plait {
namespace {

// Up to here every rank sums everything, which takes one exchange. Beyond, each sums a share, which
// takes two but moves fewer bytes.
constexpr size_t kLargestSmallBytes = size_t{256} << 10;

int64_t bytes_of(const Tensor& x) {
  return x.rows * x.stride * static_cast<int64_t>(size_of(x.dtype));
}

// Room for a tensor like x from each rank.
Stack take_stack(Scratch::Scope& scope, const Group& group, const Tensor& x) {
  const Tensor first = scope.take(group.size * x.rows, x.cols, x.dtype).row_range(0, x.rows);
  return {first, group.size, bytes_of(first)};
}

}  // namespace

void Backend::all_reduce(const AllReduceArgs& args) {
  const auto& [group, part, out, accumulate] = args;
  PLAIT_CHECK(part.stride == part.cols && out.stride == part.cols);
  auto scope = scratch().scope();
  const Stack parts = take_stack(scope, group, part);
  if (scratch().measuring() || part.rows == 0) return;
  const size_t bytes = bytes_of(part);
  if (group.size == 2 || bytes <= kLargestSmallBytes || part.cols % (8 * group.size) != 0) {
    group.transport->all_gather(part.data, parts.first.data, bytes);
    return sum_stack({parts, out, accumulate});
  }
  // A share is a run of bytes, which is summed as if it had shorter rows.
  const size_t share = bytes / group.size;
  const auto shares_of = [&](void* data) {
    return Stack{Tensor::dense(data, part.dtype, part.rows, part.cols / group.size), group.size,
                 static_cast<int64_t>(share)};
  };
  const Tensor own = shares_of(out.data)[group.rank];
  const Stack spare = shares_of(parts[1].data);
  group.transport->all_to_all(part.data, parts.first.data, share);
  sum_stack({shares_of(parts.first.data), own, accumulate});
  copy_stack({{own}, {spare.first}, own.cols});
  group.transport->all_gather(spare.first.data, out.data, share);
}

void Backend::all_gather(const AllGatherArgs& args) {
  const auto& [group, x, out] = args;
  auto scope = scratch().scope();
  const Stack parts = take_stack(scope, group, x);
  Tensor sent = x;
  if (x.stride != parts.first.stride) {
    sent = scope.take(x.rows, x.cols, x.dtype);
    copy_stack({{x}, {sent}, x.cols});
  }
  if (scratch().measuring() || x.rows == 0) return;
  group.transport->all_gather(sent.data, parts.first.data, parts.step_bytes);
  copy_stack(
      {parts, Stack::of_columns(out, group.size, x.cols), out.cols - (group.size - 1) * x.cols});
}

void Backend::combine(const CombineArgs& args) {
  const Group& group = args.group;
  const int rows = args.out.rows;
  const int heads = args.log_masses.cols / group.size;
  // A piece has its results, and then their masses.
  const Tensor shape = Tensor::dense(nullptr, args.out.dtype, rows, args.out.cols);
  const int64_t piece_bytes = bytes_of(shape) + round_up(int64_t{4} * rows * heads, 16);
  const auto results_in = [&](std::byte* pieces) {
    return Stack{Tensor::dense(pieces, shape.dtype, rows, shape.cols), group.size, piece_bytes};
  };
  const auto masses_in = [&](std::byte* pieces) {
    return Stack{Tensor::dense(pieces + bytes_of(shape), DType::kF32, rows, heads), group.size,
                 piece_bytes};
  };
  auto scope = scratch().scope();
  auto* sent = scope.take_array<std::byte>(group.size * piece_bytes);
  auto* received = scope.take_array<std::byte>(group.size * piece_bytes);
  copy_stack({Stack::of_columns(args.parts, group.size, shape.cols), results_in(sent), shape.cols});
  copy_stack({Stack::of_columns(args.log_masses, group.size, heads), masses_in(sent), heads});
  if (!scratch().measuring() && rows > 0) group.transport->all_to_all(sent, received, piece_bytes);
  merge_stack({results_in(received), masses_in(received), args.gated_q, args.rounds, args.out});
}

void Backend::hand_over(const HandOverArgs& args) {
  if (!scratch().measuring()) args.group.transport->shift(args.sent, args.received);
}

}  // namespace plait
