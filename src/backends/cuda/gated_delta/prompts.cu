// Cuts a step's prompts into segments, and queues `prepare` and `scan` for each.
//
// A scan keeps only one multiprocessor busy for each head of each prompt. So on Hopper the next
// segment is prepared beside it on the others, into a second set of records. Segments change no
// bit: between them S is stored as it is.
#include <algorithm>

#include "backends/cuda/gated_delta/chunk.cuh"

namespace plait::cuda::delta {
namespace {

Records take_records(Scratch::Scope& scratch, const GatedDeltaShape& shape, size_t chunks) {
  const size_t rows = chunks * kChunkRows;
  return {scratch.take_array<uint16_t>(rows * shape.key_heads * 2 * shape.key_dim),
          scratch.take_array<uint16_t>(rows * shape.value_heads * shape.value_dim),
          scratch.take_array<Mixing>(chunks * shape.value_heads)};
}

}  // namespace

void run_prompts(Queue& queue, const Layer& layer, const Batch& batch) {
  const std::span<const SeqInfo> prompts = batch.prompts;
  if (prompts.empty()) return;
  // However these rows were shared among prompts, they would make no more chunks than this.
  const int most_chunks = prompts.back().first_row + prompts.back().rows;
  const int capacity = std::min(most_chunks, kSegmentChunks);
  auto scratch = queue.scratch().scope();
  Records records = take_records(scratch, layer.shape, capacity);
  Records spare = take_records(scratch, layer.shape, capacity);

  PrepareParams preparing{.layer = layer};
  ScanParams scanning{.layer = layer};
  int chunks = 0;
  int runs = 0;
  const auto launch_segment = [&] {
    preparing.records = scanning.records = records;
    prepare(queue, preparing, chunks);
    scan(queue, scanning, runs);
    preparing.beside_scan = true;
    std::swap(records, spare);
    chunks = runs = 0;
  };
  for (const SeqInfo& prompt : prompts) {
    for (int done = 0; done < prompt.rows; done += kChunkRows) {
      const Span span{prompt.slot, prompt.start + done, prompt.first_row + done,
                      std::min(prompt.rows - done, kChunkRows)};
      if (done == 0 || runs == 0) {
        scanning.runs[runs++] = {span, chunks};
      } else {
        scanning.runs[runs - 1].span.rows += span.rows;
      }
      const int32_t snapshot = batch.snapshot_after(span.first_row + span.rows - 1);
      scanning.snapshots[chunks] = snapshot;
      preparing.chunks[chunks++] = {span, done == 0, snapshot};
      if (chunks == capacity) launch_segment();
    }
  }
  if (chunks > 0) launch_segment();
}

}  // namespace plait::cuda::delta
