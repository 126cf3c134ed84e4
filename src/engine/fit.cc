#include "engine/fit.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>

#include "base/error.h"
#include "base/format.h"
#include "base/log.h"
#include "parallel/ranks.h"

namespace plait {
namespace {

struct Defaults {
  int seqs;
  int rows;
  double step_timeout;
};

// A CPU is compute-bound at a few rows, so larger steps would only lengthen the pauses in streams.
Defaults defaults_for(const Device& device) {
  return device.runs_on_cpu() ? Defaults{.seqs = 16, .rows = 512, .step_timeout = 1800}
                              : Defaults{.seqs = 256, .rows = 8192, .step_timeout = 60};
}

constexpr int kMaxSeqs = 4096;
constexpr int kMaxRows = 1 << 20;
// Generating rows need more scratch than prompt rows, so a step replays only so many.
constexpr int kReplayRows = 256;
// For what a GPU's driver allocates later: graphs, and kernels that are loaded at their first use.
constexpr int64_t kDriverReserveBytes = int64_t{384} << 20;
constexpr int kDefaultQueue = 4096;
// So that all ranks have ended within 30 s of one GPU's hanging.
constexpr double kGpuRanksStepTimeout = 20;
// The CPU's arena is the host's memory, of which only touched pages count. Others need that too.
constexpr int64_t kMostKeptHostBytes = int64_t{4} << 30;

void require_range(std::string_view flag, std::optional<int> value, int least, int most) {
  if (value && (*value < least || *value > most)) {
    throw ConfigError(str("{} must be from {} to {}, but it is {}.", flag, least, most, *value));
  }
}

StepLimits wanted_limits(const Device& device, const Model& model, const EngineOptions& options) {
  check(options, model.info());
  const Defaults defaults = defaults_for(device);
  const int seqs = options.max_num_seqs.value_or(
      std::min(defaults.seqs, options.max_num_batched_tokens.value_or(defaults.seqs)));
  const int rows = options.max_num_batched_tokens.value_or(std::max(defaults.rows, seqs));
  return {.seqs = seqs,
          .rows = rows,
          .generating_rows = std::min(rows, seqs + kReplayRows),
          .length = options.max_model_len.value_or(model.info().max_positions),
          .state_blocks = model.state_layout().state_blocks(),
          .attention_parity = model.info().attention_parity_tokens,
          .drafts = options.speculates ? model.info().most_drafts : 0,
          .reach = model.info().reach,
          .stages = model.info().shard.pipeline.size};
}

// What the cache may take. The weights are loaded already, and the working memory is not.
int64_t spare_bytes(const Device& device, const MemoryReport& report, double utilization) {
  const auto share = [&](uint64_t bytes) {
    return static_cast<int64_t>(utilization * static_cast<double>(bytes));
  };
  const uint64_t free_bytes = device.memory().free_bytes;
  const int64_t allowed = share(report.device_bytes) - static_cast<int64_t>(report.weight_bytes);
  const int64_t present =
      device.is_host() ? share(free_bytes) : static_cast<int64_t>(free_bytes) - kDriverReserveBytes;
  return std::max<int64_t>(0,
                           std::min(allowed, present) - static_cast<int64_t>(report.working_bytes));
}

CacheOptions cache_options(const Device& device, const EngineOptions& options,
                           const StepLimits& limits, int64_t blocks, int64_t block_bytes) {
  CacheOptions cache{
      .blocks = static_cast<int>(blocks),
      .host_blocks = static_cast<int>(std::min<int64_t>(
          std::llround(std::ldexp(options.kv_offloading_size, 30)) / block_bytes, INT32_MAX)),
      .keeps = options.enable_prefix_caching};
  if (options.kv_offloading_size > 0 && device.is_host()) {
    throw ConfigError(
        "--kv-offloading-size moves a GPU's cache to the host, and the CPU's is there already. "
        "Drop the flag.");
  }
  if (options.kv_offloading_size > 0 && cache.host_blocks <= limits.state_blocks) {
    throw ConfigError(str("--kv-offloading-size {} holds no prefix, since one needs {}. Raise it.",
                          options.kv_offloading_size,
                          format_bytes((limits.state_blocks + 1) * block_bytes)));
  }
  if (device.is_host() && !options.num_gpu_blocks_override) {
    cache.most_kept_blocks = static_cast<int>(
        std::max<int64_t>(kMostKeptHostBytes / block_bytes, limits.pages() + limits.state_blocks));
  }
  return cache;
}

}  // namespace

int default_max_num_seqs(const Device& device) { return defaults_for(device).seqs; }

void check(const EngineOptions& options, const ModelInfo& model) {
  require_range("--max-num-seqs", options.max_num_seqs, 1, kMaxSeqs);
  require_range("--max-num-batched-tokens", options.max_num_batched_tokens, kPageTokens, kMaxRows);
  require_range("--num-gpu-blocks-override", options.num_gpu_blocks_override, 1, INT32_MAX);
  require_range("--max-num-queued-reqs", options.max_num_queued_reqs, 1, INT32_MAX);
  if (options.step_timeout && !(*options.step_timeout > 0)) {
    throw ConfigError(str("--step-timeout must be above 0, but it is {}.", *options.step_timeout));
  }
  if (!(options.kv_offloading_size >= 0))
    throw ConfigError("--kv-offloading-size must be at least 0.");
  if (options.kv_offloading_size > 0 && !options.enable_prefix_caching) {
    throw ConfigError(
        "--kv-offloading-size extends the prefix cache, which --no-enable-prefix-caching turns "
        "off. "
        "Drop one of them.");
  }
  if (options.max_num_batched_tokens && options.max_num_seqs > options.max_num_batched_tokens) {
    throw ConfigError(
        str("--max-num-batched-tokens {} leaves no row for some of the --max-num-seqs {} "
            "sequences. Raise the first or lower the second.",
            *options.max_num_batched_tokens, *options.max_num_seqs));
  }
  if (options.max_model_len > model.max_positions) {
    throw ConfigError(
        str("--max-model-len {} is beyond the model's {} positions. Lower it, or extend the model "
            "with RoPE scaling through --hf-overrides.",
            *options.max_model_len, model.max_positions));
  }
  require_range("--max-model-len", options.max_model_len, 1, model.max_positions);
  if (!(options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1)) {
    throw ConfigError(str("--gpu-memory-utilization must be above 0 and at most 1, but it is {}.",
                          options.gpu_memory_utilization));
  }
}

Fit fit_to_device(Backend& backend, const Model& model, const EngineOptions& options,
                  Ranks* ranks) {
  const auto least = [&](int64_t value) { return ranks != nullptr ? ranks->least(value) : value; };
  const Device& device = backend.device();
  StepLimits limits = wanted_limits(device, model, options);
  limits.state_blocks = static_cast<int>(-least(-limits.state_blocks));
  MemoryReport report{.device_bytes = device.memory().total_bytes,
                      .weight_bytes = model.info().weight_bytes,
                      .working_bytes = StepPass::measure(backend, model, limits),
                      .state_blocks = limits.state_blocks};

  const auto block_bytes = static_cast<int64_t>(model.state_layout().block_bytes());
  const int64_t spare = spare_bytes(device, report, options.gpu_memory_utilization);
  const int64_t blocks_per_seq = limits.state_blocks + limits.pages();
  const std::string budget =
      str("{} is left for it on {} ({}, with {} free) after {} of weights and {} of working memory",
          format_bytes(spare), device.name(), format_bytes(report.device_bytes),
          format_bytes(device.memory().free_bytes), format_bytes(report.weight_bytes),
          format_bytes(report.working_bytes));
  const std::string more_memory =
      str("raise --gpu-memory-utilization (now {}), lower --max-num-batched-tokens (now {}) or "
          "--max-num-seqs (now {}), or free memory that other programs hold",
          options.gpu_memory_utilization, limits.rows, limits.seqs);

  // Running sequences never need more than every slot at its full length, with the scheduler's
  // margin and a snapshot. The prefix cache can use whatever a GPU has.
  int64_t useful = (blocks_per_seq + 1 + limits.state_blocks) * limits.seqs;
  if (options.enable_prefix_caching) {
    useful = device.is_host() ? useful + kMostKeptHostBytes / block_bytes : INT32_MAX;
  }
  int64_t blocks = least(std::min<int64_t>({spare / block_bytes, useful, INT32_MAX}));
  std::string shortage = budget;
  std::string cure = more_memory;
  if (options.num_gpu_blocks_override) {
    blocks = *options.num_gpu_blocks_override;
    if (blocks * block_bytes > spare) {
      throw ConfigError(
          str("--num-gpu-blocks-override {} needs {} of cache, but {}. Lower it to {}, or {}.",
              blocks, format_bytes(blocks * block_bytes), budget, spare / block_bytes, cure));
    }
    shortage =
        str("--num-gpu-blocks-override {} gives {}", blocks, format_bytes(blocks * block_bytes));
    cure = "raise --num-gpu-blocks-override";
  }

  if (blocks <= limits.state_blocks) {
    throw ConfigError(str("Even a short sequence needs {} of cache, but {}. To make room, {}.",
                          format_bytes((limits.state_blocks + 1) * block_bytes), shortage, cure));
  }
  if (blocks < blocks_per_seq) {
    const auto longest = static_cast<int>((blocks - limits.state_blocks) * kPageTokens);
    const std::string cause = str("{} tokens need {} of cache, but {}", limits.length,
                                  format_bytes(blocks_per_seq * block_bytes), shortage);
    if (options.max_model_len) {
      throw ConfigError(str("{}. Lower --max-model-len to {}, or {}.", cause, longest, cure));
    }
    log_warning("The model's {}, so --max-model-len is {}. For more, {}.", cause, longest, cure);
    limits.length = longest;
    report.working_bytes = StepPass::measure(backend, model, limits);
  }
  report.blocks = static_cast<int>(blocks);
  report.cache_bytes = blocks * block_bytes;
  const CacheOptions cache = cache_options(device, options, limits, blocks, block_bytes);
  report.host_blocks = cache.host_blocks;
  report.host_cache_bytes = cache.host_blocks * block_bytes;
  const int replicas = ranks != nullptr ? ranks->layout().data : 1;
  const EngineLimits engine{
      .max_model_len = limits.length,
      .max_num_seqs = limits.seqs,
      .max_num_batched_tokens = limits.rows,
      .max_num_queued_reqs =
          options.max_num_queued_reqs.value_or(replicas * limits.seqs + kDefaultQueue),
      .step_timeout = options.step_timeout.value_or(ranks != nullptr && !device.runs_on_cpu()
                                                        ? kGpuRanksStepTimeout
                                                        : defaults_for(device).step_timeout),
      .most_drafts = limits.drafts,
      .replicas = replicas};
  return {limits, cache, engine, report};
}

Fit fit_all(Backend& backend, const Model& model, const EngineOptions& options, Ranks* ranks) {
  if (ranks != nullptr) ranks->broadcast(Message::of(options));
  return fit_to_device(backend, model, options, ranks);
}

RunnerOptions runner_options(const Fit& fit, const EngineOptions& options, bool timed) {
  return {.limits = fit.limits,
          .scratch_bytes = fit.memory.working_bytes,
          .blocks = fit.memory.blocks,
          .graphs = !options.enforce_eager && !options.pooling,
          .timed = timed || fit.limits.drafts > 0,
          .pooling = options.pooling,
          .logprobs_mode = options.logprobs_mode};
}

std::string describe(const MemoryReport& report) {
  std::string text = str("weights {}, working memory {}, cache {} ({} tokens",
                         format_bytes(report.weight_bytes), format_bytes(report.working_bytes),
                         format_bytes(report.cache_bytes), int64_t{report.blocks} * kPageTokens);
  if (report.state_blocks > 0) {
    text +=
        str(", less {} for each running sequence's fixed state", report.state_blocks * kPageTokens);
  }
  text += str(") of {}", format_bytes(report.device_bytes));
  if (report.host_blocks > 0) {
    text += str("; {} of cache on the host", format_bytes(report.host_cache_bytes));
  }
  if (report.graphs > 0) text += str("; graphs for {} sizes of step", report.graphs);
  return text;
}

}  // namespace plait
