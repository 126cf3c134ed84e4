#include "backends/cuda/ngrams/feeder.h"

#include <chrono>

namespace plait::cuda {
namespace {

using Clock = std::chrono::steady_clock;

// The mailbox is watched without a pause for so long after a request, and then only now and then.
constexpr auto kWatchfulFor = std::chrono::milliseconds(100);
constexpr auto kNap = std::chrono::milliseconds(1);

uint32_t read(uint32_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }
void count_one(uint32_t& word) { std::atomic_ref(word).store(word + 1, std::memory_order_release); }

int generating_rows(const Batch& batch) {
  return batch.prompts.empty() ? batch.shape.rows : batch.shape.generating_rows;
}

size_t bytes_of_trays(const NgramLookup& lookup, int rows) {
  return lookup.tables.size() * Tray::pitch_of(lookup) * rows;
}

}  // namespace

// Queued kernels may still wait for the thread.
NgramFeeder::~NgramFeeder() {
  if (watcher_.joinable()) cudaStreamSynchronize(queue_.stream());
}

void NgramFeeder::grow(Pinned& pinned, size_t bytes) {
  if (bytes <= pinned.bytes) return;
  device_.synchronize();
  pinned = {device_.allocate_pinned(bytes), bytes};
}

void NgramFeeder::reserve(const NgramLookup& lookup, int rows) {
  grow(tokens_, sizeof(int32_t) * kMostNgramTokens * rows);
  grow(answers_, bytes_of_trays(lookup, rows));
  if (mailbox_) return;
  mailbox_ = device_.allocate_pinned(sizeof(Mailbox));
  std::construct_at(mailbox());
  asked_ = device_.allocate(sizeof(uint32_t));
  device_.fill(asked_.get(), 0, sizeof(uint32_t));
  watcher_ = std::jthread([this](const std::stop_token& stop) { answer_requests(stop); });
}

Tray NgramFeeder::tray_of(const NgramLookup& lookup, int table, int rows) const {
  const Tray all{static_cast<std::byte*>(answers_.memory.get()), Tray::pitch_of(lookup)};
  return {all.entry(table * rows), all.pitch};
}

void NgramFeeder::stage(const StageNgramsArgs& args) {
  const Batch& batch = *args.batch;
  const NgramLookup& lookup = *args.lookup;
  const int generating = generating_rows(batch);
  if (queue_.scratch().measuring()) {
    reserve(lookup, generating);
    return prompts_.reserve(lookup, batch.shape.rows - generating);
  }
  PLAIT_CHECK(mailbox_ && bytes_of_trays(lookup, generating) <= answers_.bytes);
  if (!batch.prompts.empty()) prompts_.stage(lookup, batch);
  expecting_ = true;
  if (generating == 0) return;
  ask_for_rows(
      queue_,
      {batch, generating, &lookup, lookup.order, static_cast<int>(lookup.tables.size()), mailbox(),
       static_cast<uint32_t*>(asked_.get()), static_cast<int32_t*>(tokens_.memory.get())});
}

void NgramFeeder::take(const TakeNgramsArgs& args) {
  if (queue_.scratch().measuring()) return;
  const int generating = generating_rows(*args.batch);
  if (generating > 0) {
    await_rows(queue_, {mailbox(), static_cast<uint32_t*>(asked_.get()),
                        static_cast<int>(args.lookup->tables.size()) - 1 - args.table});
    take_rows(queue_, {tray_of(*args.lookup, args.table, generating),
                       args.out.row_range(0, generating), args.rounds});
  }
  if (generating < args.out.rows) {
    prompts_.take(args.table, args.out.row_range(generating, args.out.rows - generating),
                  args.rounds);
  }
}

void NgramFeeder::answer_requests(const std::stop_token& stop) {
  Mailbox& box = *mailbox();
  Gatherer gatherer;
  for (Clock::time_point last = Clock::now(); !stop.stop_requested();) {
    if (read(box.asked) == box.answered) {
      if (expecting_.exchange(false)) last = Clock::now();
      if (Clock::now() - last > kWatchfulFor) std::this_thread::sleep_for(kNap);
      if (yields_) std::this_thread::yield();
      continue;
    }
    // Once the last table is answered, the lookup may be gone.
    const NgramLookup& lookup = *box.lookup;
    const int rows = box.rows;
    const auto* tokens = static_cast<const int32_t*>(tokens_.memory.get());
    for (int table = 0, tables = static_cast<int>(lookup.tables.size()); table < tables; ++table) {
      gatherer.gather(lookup, table, tokens, tray_of(lookup, table, rows), 0, rows);
      count_one(box.answered);
    }
    gatherer.look_back();
    last = Clock::now();
  }
}

}  // namespace plait::cuda
