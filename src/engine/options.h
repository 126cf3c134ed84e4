// What an engine is asked for at start-up, and what it settled on.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "models/model.h"
#include "runner/step_pass.h"

namespace plait {

enum class SchedulingPolicy : uint8_t { kFcfs, kPriority };

// Each field is the flag of the same name. An absent one is fitted to the model and the machine.
struct EngineOptions {
  std::optional<int> max_model_len;  // Absent: the model's own, or the longest that fits.
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;
  // The share of a GPU's memory, or of the host's when the CPU computes, that Plait may hold.
  double gpu_memory_utilization = 0.92;
  // The cache's size in blocks, in place of all the memory that is left.
  std::optional<int> num_gpu_blocks_override;
  bool enforce_eager = false;
  // Keys the seeds of requests that bring none. Absent: they differ from run to run.
  std::optional<uint64_t> seed;
  LogprobsMode logprobs_mode = LogprobsMode::kRawLogprobs;  // For generated tokens.
  bool pooling = false;                                     // Whether requests may ask for it.
  bool enable_prefix_caching = true;
  double kv_offloading_size = 0;  // GiB of pinned host memory, for what the GPU evicts.
  SchedulingPolicy scheduling_policy = SchedulingPolicy::kFcfs;
  std::optional<int> max_num_queued_reqs;  // Waiting and running together.
  std::optional<double> step_timeout;      // Seconds, after which the engine counts as failed.
  // If the model has a drafter. Otherwise every step gets all the drafts that there is room for.
  bool adaptive_drafts = true;
  bool speculates = true;  // Otherwise it only keeps its state up to date.
};

// Throws ConfigError for options that are wrong on any device. An engine checks them too; this lets
// them be refused before the weights are loaded.
void check(const EngineOptions& options, const ModelInfo& model);

int default_max_num_seqs(const Device& device);

struct EngineLimits {
  int max_model_len = 0;  // A prompt and its answer together.
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int max_num_queued_reqs = 0;
  double step_timeout = 0;
  int most_drafts = 0;
  int replicas = 1;  // Each has the limits above, but for the queue, and a cache of its own.
};

// Of one rank.
struct MemoryReport {
  uint64_t device_bytes = 0;
  uint64_t weight_bytes = 0;
  uint64_t working_bytes = 0;  // Scratch and the slot tables.
  uint64_t cache_bytes = 0;
  int blocks = 0;
  int state_blocks = 0;  // Of those, what each running sequence holds beside its pages.
  int graphs = 0;
  uint64_t host_cache_bytes = 0;
  int host_blocks = 0;
};

// One line without a full stop: "weights 34.9 GiB, working memory 1.2 GiB, cache …".
std::string describe(const MemoryReport& report);

}  // namespace plait
