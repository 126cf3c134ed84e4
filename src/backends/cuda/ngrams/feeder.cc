#include "backends/cuda/ngrams/feeder.h"

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "backends/cuda/ngrams/exchange.h"
#include "base/thread_pool.h"

namespace plait::cuda {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMostThreads = 8;
constexpr int kTaskRows = 32;
// The mailbox is watched without a pause for so long after a request, and then only now and then.
constexpr auto kWatchfulFor = std::chrono::milliseconds(100);
constexpr auto kNap = std::chrono::milliseconds(1);

uint32_t read(uint32_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }
void count_one(uint32_t& word) { std::atomic_ref(word).store(word + 1, std::memory_order_release); }

int generating_rows(const Batch& batch) {
  return batch.prompts.empty() ? batch.shape.rows : batch.shape.generating_rows;
}

// A row that is not in memory costs a read of the disk, and faults would make those one at a time.
// Asking ahead costs a system call for each row, so it is done only while there are such reads.
class Gatherer {
 public:
  void gather(const NgramLookup& lookup, int table, const int32_t* tokens, const Tray& tray,
              int first, int end) {
    for (int row = first; cold_ && row < end; ++row)
      lookup.page_in(table, tokens + row * kMostNgramTokens);
    for (int row = first; row < end; ++row)
      lookup.gather(table, tokens + row * kMostNgramTokens, tray.entry(table, row));
  }

  void look_back() {
    rusage usage{};
    ::getrusage(RUSAGE_THREAD, &usage);
    cold_ = std::exchange(reads_, usage.ru_majflt + usage.ru_inblock) !=
            usage.ru_majflt + usage.ru_inblock;
  }

 private:
  bool cold_ = false;
  int64_t reads_ = 0;
};

}  // namespace

// Queued kernels may still wait for the threads.
NgramFeeder::~NgramFeeder() {
  if (!threads_.empty()) cudaStreamSynchronize(queue_.stream());
}

void NgramFeeder::grow(Pinned& pinned, size_t bytes) {
  if (bytes <= pinned.bytes) return;
  device_.synchronize();
  pinned = {device_.allocate_pinned(bytes), bytes};
}

void NgramFeeder::reserve(const NgramLookup& lookup, int generating, int prompt_rows) {
  const size_t row_bytes = lookup.tables.size() * Tray::pitch_of(lookup);
  grow(tokens_, sizeof(int32_t) * kMostNgramTokens * generating);
  grow(generated_, row_bytes * generating);
  for (Pinned& pinned : prompts_) grow(pinned, row_bytes * prompt_rows);
  if (mailbox_) return;
  mailbox_ = device_.allocate_pinned(sizeof(Mailbox));
  std::construct_at(mailbox());
  asked_ = device_.allocate(sizeof(uint32_t));
  device_.fill(asked_.get(), 0, sizeof(uint32_t));
  threads_.emplace_back([this](const std::stop_token& stop) { answer_requests(stop); });
  threads_.emplace_back([this](const std::stop_token& stop) { run_jobs(stop); });
}

Tray NgramFeeder::generating_tray(const NgramLookup& lookup, int rows) const {
  return {static_cast<std::byte*>(generated_.memory.get()), rows, Tray::pitch_of(lookup)};
}

void NgramFeeder::stage(const StageNgramsArgs& args) {
  const Batch& batch = *args.batch;
  const NgramLookup& lookup = *args.lookup;
  const int generating = generating_rows(batch);
  if (queue_.scratch().measuring())
    return reserve(lookup, generating, batch.shape.rows - generating);
  PLAIT_CHECK(mailbox_ &&
              lookup.tables.size() * Tray::pitch_of(lookup) * generating <= generated_.bytes);
  if (!batch.prompts.empty()) queue_prompts(lookup, batch);
  expecting_ = true;
  ask_for_rows(queue_,
               {batch, generating, &lookup, lookup.order, static_cast<int>(lookup.tables.size()),
                batch.prompts.empty() ? 0 : prompt_steps_, mailbox(),
                static_cast<uint32_t*>(asked_.get()), static_cast<int32_t*>(tokens_.memory.get())});
}

void NgramFeeder::queue_prompts(const NgramLookup& lookup, const Batch& batch) {
  const int first_row = batch.shape.generating_rows;
  const Pinned& pinned = prompts_.at(++prompt_steps_ % prompts_.size());
  prompt_tray_ = {static_cast<std::byte*>(pinned.memory.get()), batch.shape.rows - first_row,
                  Tray::pitch_of(lookup)};
  prompt_tables_ += lookup.tables.size();
  PLAIT_CHECK(lookup.tables.size() * prompt_tray_.pitch * prompt_tray_.rows <= pinned.bytes &&
              batch.histories.size() == batch.prompts.size());
  Job job{&lookup, prompt_steps_, prompt_tray_,
          std::vector<int32_t>(size_t{kMostNgramTokens} * prompt_tray_.rows)};
  for (size_t index = 0; index < batch.prompts.size(); ++index) {
    const SeqInfo& seq = batch.prompts[index];
    for (int i = 0; i < seq.rows; ++i) {
      last_tokens(batch.histories[index], seq.start + i, lookup.order,
                  &job.tokens[(seq.first_row - first_row + i) * kMostNgramTokens]);
    }
  }
  const std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  wake_.notify_one();
}

void NgramFeeder::take(const TakeNgramsArgs& args) {
  if (queue_.scratch().measuring()) return;
  const int generating = generating_rows(*args.batch);
  const uint32_t later = args.lookup->tables.size() - 1 - args.table;
  take_rows(queue_, {args.table, generating_tray(*args.lookup, generating), &mailbox()->answered,
                     static_cast<uint32_t*>(asked_.get()), -later,
                     args.out.row_range(0, generating), args.rounds});
  take_rows(queue_,
            {args.table, prompt_tray_, &mailbox()->prompts_ready, nullptr, prompt_tables_ - later,
             args.out.row_range(generating, args.out.rows - generating), args.rounds});
}

void NgramFeeder::answer_requests(const std::stop_token& stop) {
  Mailbox& box = *mailbox();
  Gatherer gatherer;
  for (Clock::time_point last = Clock::now(); !stop.stop_requested();) {
    if (read(box.asked) == box.answered) {
      if (expecting_.exchange(false)) last = Clock::now();
      if (Clock::now() - last > kWatchfulFor) std::this_thread::sleep_for(kNap);
      continue;
    }
    // Once the last table is answered, the lookup may be gone.
    const NgramLookup& lookup = *box.lookup;
    const Tray tray = generating_tray(lookup, box.rows);
    const auto* tokens = static_cast<const int32_t*>(tokens_.memory.get());
    for (int table = 0, tables = static_cast<int>(lookup.tables.size()); table < tables; ++table) {
      gatherer.gather(lookup, table, tokens, tray, 0, tray.rows);
      count_one(box.answered);
    }
    gatherer.look_back();
    last = Clock::now();
  }
}

void NgramFeeder::run_jobs(const std::stop_token& stop) {
  ThreadPool pool(std::min(usable_cores(), kMostThreads));
  std::vector<Gatherer> gatherers(pool.threads());
  for (;;) {
    std::unique_lock lock(mutex_);
    if (!wake_.wait(lock, stop, [&] { return !jobs_.empty(); })) return;
    const Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    // The step before the last has read this tray.
    while (static_cast<int32_t>(job.step - read(mailbox()->prompts_begun)) > 1) {
      if (stop.stop_requested()) return;
      std::this_thread::sleep_for(kNap);
    }
    for (int table = 0, tables = static_cast<int>(job.lookup->tables.size()); table < tables;
         ++table) {
      pool.run(ceil_div(job.tray.rows, kTaskRows), [&](int task, int thread) {
        gatherers[thread].gather(*job.lookup, table, job.tokens.data(), job.tray, task * kTaskRows,
                                 std::min((task + 1) * kTaskRows, job.tray.rows));
        gatherers[thread].look_back();
      });
      count_one(mailbox()->prompts_ready);
    }
  }
}

}  // namespace plait::cuda
