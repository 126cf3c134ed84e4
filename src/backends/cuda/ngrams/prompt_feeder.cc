#include "backends/cuda/ngrams/prompt_feeder.h"

#include <algorithm>
#include <tuple>

#include "backends/cuda/ngrams/exchange.h"

namespace plait::cuda {
namespace {

constexpr int kMostThreads = 8;
constexpr int kTaskRows = 32;

std::vector<int32_t> tokens_of_prompts(const Batch& batch, int order) {
  PLAIT_CHECK(batch.histories.size() == batch.prompts.size());
  const int first_row = batch.shape.generating_rows;
  std::vector<int32_t> tokens(size_t{kMostNgramTokens} * (batch.shape.rows - first_row));
  for (size_t index = 0; index < batch.prompts.size(); ++index) {
    const SeqInfo& seq = batch.prompts[index];
    for (int i = 0; i < seq.rows; ++i) {
      last_tokens(batch.histories[index], seq.start + i, order,
                  &tokens[(seq.first_row - first_row + i) * kMostNgramTokens]);
    }
  }
  return tokens;
}

}  // namespace

struct PromptFeeder::Job {
  PromptFeeder& feeder;
  const NgramLookup& lookup;
  int table;
  Tray tray;
  std::shared_ptr<const std::vector<int32_t>> tokens;
};

PromptFeeder::~PromptFeeder() {
  if (stream_ == nullptr) return;
  cudaStreamSynchronize(stream_);
  for (cudaEvent_t event : copied_) cudaEventDestroy(event);
  for (cudaEvent_t event : taken_) cudaEventDestroy(event);
  cudaStreamDestroy(stream_);
}

void PromptFeeder::reserve(const NgramLookup& lookup, int rows) {
  const size_t table_bytes = std::max(table_bytes_, size_t{1} * rows * Tray::pitch_of(lookup));
  if (table_bytes == table_bytes_ && lookup.tables.size() <= copied_.size()) return;
  if (stream_ == nullptr) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    gatherers_.resize(pool_.emplace(std::min(usable_cores(), kMostThreads)).threads());
  }
  while (copied_.size() < lookup.tables.size()) {
    check(cudaEventCreateWithFlags(&copied_.emplace_back(), cudaEventDisableTiming));
    check(cudaEventCreateWithFlags(&taken_.emplace_back(), cudaEventDisableTiming));
  }
  device_.synchronize();
  pinned_ = device_.allocate_pinned(copied_.size() * table_bytes);
  on_device_ = device_.allocate(copied_.size() * table_bytes);
  table_bytes_ = table_bytes;
}

void PromptFeeder::stage(const NgramLookup& lookup, const Batch& batch) {
  const int rows = batch.shape.rows - batch.shape.generating_rows;
  pitch_ = Tray::pitch_of(lookup);
  const size_t bytes = size_t{1} * rows * pitch_;
  PLAIT_CHECK(bytes <= table_bytes_ && lookup.tables.size() <= copied_.size());
  const auto tokens =
      std::make_shared<const std::vector<int32_t>>(tokens_of_prompts(batch, lookup.order));
  for (int table = 0; table < std::ssize(lookup.tables); ++table) {
    const Tray tray{static_cast<std::byte*>(pinned_.get()) + table * table_bytes_, pitch_};
    auto job = std::make_unique<Job>(Job{*this, lookup, table, tray, tokens});
    check(cudaLaunchHostFunc(stream_, gather, job.get()));
    std::ignore = job.release();
    check(cudaStreamWaitEvent(stream_, taken_[table]));
    check(cudaMemcpyAsync(static_cast<std::byte*>(on_device_.get()) + table * table_bytes_,
                          tray.entries, bytes, cudaMemcpyHostToDevice, stream_));
    check(cudaEventRecord(copied_[table], stream_));
  }
}

void PromptFeeder::take(int table, Tensor out, bool rounds) {
  check(cudaStreamWaitEvent(queue_.stream(), copied_[table]));
  queue_.barrier();
  take_rows(
      queue_,
      {{static_cast<std::byte*>(on_device_.get()) + table * table_bytes_, pitch_}, out, rounds});
  check(cudaEventRecord(taken_[table], queue_.stream()));
  queue_.barrier();
}

void PromptFeeder::gather(void* erased) {
  const std::unique_ptr<Job> job(static_cast<Job*>(erased));
  const auto rows = static_cast<int>(job->tokens->size() / kMostNgramTokens);
  job->feeder.pool_->run(ceil_div(rows, kTaskRows), [&](int task, int thread) {
    Gatherer& gatherer = job->feeder.gatherers_[thread];
    gatherer.gather(job->lookup, job->table, job->tokens->data(), job->tray, task * kTaskRows,
                    std::min((task + 1) * kTaskRows, rows));
    gatherer.look_back();
  });
}

}  // namespace plait::cuda
