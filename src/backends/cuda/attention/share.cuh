// A block's walk through its share of the listed pages. See segments.cuh.
#pragma once

#include "backends/cuda/attention/segments.cuh"

namespace plait::cuda::attn {

// In shared memory.
struct RowList {
  // Aligned, or its wide loads would also cover a neighbour that is being written.
  alignas(16) int warp_pages[kLaunchRows / kWarpSize];
  int slots[kLaunchRows];
  int positions[kLaunchRows];
  Sight sights[kLaunchRows];
  int starts[kLaunchRows + 1];  // In the list of pages.
};

// One page of one unit.
struct Cursor {
  int row;  // Within the launch.
  int unit;
  int unit_start;  // In the list of pages.
  Segments segments;
  int page;
  int segment;
  int page_in_segment;

  __device__ bool ends_unit() const { return page + 1 == segments.pages; }
  __device__ bool ends_segment() const {
    return page_in_segment + 1 == segments.pages_each || ends_unit();
  }
};

class Share {
 public:
  // By the whole block, of kLaunchRows threads.
  __device__ Share(const GeneratingParams& p, RowList& list)
      : list_(list), units_per_row_(p.units_per_row()) {
    const int row = threadIdx.x;
    const int lane = row % kWarpSize;
    const RowInfo info = row < p.rows ? p.op.rows[p.first_row + row] : RowInfo{kPaddingSlot};
    const Sight sight = Sight::of(p.op, info);
    int end = sight.pages() * units_per_row_;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, step);
      if (lane >= step) end += earlier;
    }
    if (lane == kWarpSize - 1) list.warp_pages[row / kWarpSize] = end;
    __syncthreads();
    int listed = 0;
#pragma unroll
    for (int warp = 0; warp < kLaunchRows / kWarpSize; ++warp) {
      if (warp == row / kWarpSize) end += listed;
      listed += list.warp_pages[warp];
    }
    list.slots[row] = info.slot;
    list.positions[row] = info.position;
    list.sights[row] = sight;
    list.starts[row + 1] = end;
    if (row == 0) list.starts[0] = 0;

    pages_ = p.share_pages(listed);
    begin_ = blockIdx.x * pages_;
    end_ = min(begin_ + pages_, listed);
    first_row_ = __syncthreads_count(end <= begin_);
  }

  // The first page of the first segment that starts in or after this share.
  __device__ Cursor first() const {
    Cursor cursor{.row = first_row_, .unit_start = begin_};
    if (begin_ >= end_) return cursor;
    enter_row(cursor);
    const int pages = cursor.segments.pages;
    cursor.unit = (begin_ - list_.starts[cursor.row]) / pages;
    cursor.unit_start = list_.starts[cursor.row] + cursor.unit * pages;
    cursor.segment = cursor.segments.before(begin_ - cursor.unit_start);
    cursor.page = cursor.segment * cursor.segments.pages_each;
    if (cursor.page >= pages) next_unit(cursor);
    return cursor;
  }

  __device__ Cursor after(Cursor cursor) const {
    if (cursor.ends_unit()) {
      next_unit(cursor);
      return cursor;
    }
    ++cursor.page;
    if (++cursor.page_in_segment == cursor.segments.pages_each) {
      cursor.page_in_segment = 0;
      ++cursor.segment;
    }
    return cursor;
  }

  __device__ bool holds(const Cursor& cursor) const {
    return cursor.unit_start + cursor.page - cursor.page_in_segment < end_;
  }

  __device__ bool holds_start_of(const Cursor& cursor) const { return cursor.unit_start >= begin_; }
  __device__ int share_with_start_of(const Cursor& cursor) const {
    return cursor.unit_start / pages_;
  }

 private:
  __device__ void enter_row(Cursor& cursor) const {
    cursor.segments = Segments(list_.sights[cursor.row].pages());
  }

  __device__ void next_unit(Cursor& cursor) const {
    cursor.unit_start += cursor.segments.pages;
    cursor.page = cursor.segment = cursor.page_in_segment = 0;
    if (++cursor.unit < units_per_row_ || !holds(cursor)) return;
    cursor.unit = 0;
    do ++cursor.row;
    while (list_.slots[cursor.row] == kPaddingSlot);
    enter_row(cursor);
  }

  const RowList& list_;
  int units_per_row_;
  int pages_;
  int begin_;
  int end_;
  int first_row_;
};

}  // namespace plait::cuda::attn
