#include "cli/fingerprint.h"

#include <type_traits>

#include "base/format.h"
#include "checkpoint/digest.h"

namespace plait {
namespace {

template <typename Value>
std::string show(const Value& value) {
  if constexpr (requires { value.has_value(); }) {
    return value ? show(*value) : "auto";
  } else if constexpr (std::is_same_v<Value, DType>) {
    return std::string(name_of(value));
  } else {
    return str("{}", value);
  }
}

}  // namespace

Fingerprint::value_type kernels_of(const Backend& backend) {
  return {"their kernels", backend.describe_kernel({.rows = 128, .cols = 128})};
}

Fingerprint fingerprint_of(const ModelFlags& flags, Backend& backend,
                           std::span<const std::filesystem::path> folders) {
  const Layout& layout = flags.parallel.layout;
  const EngineOptions& engine = flags.engine;
  const bool stored = flags.load_format != LoadFormat::kDummy;
  std::string digests;
  for (const std::filesystem::path& folder : folders) {
    if (!folder.empty()) digests += str("{:016x}", digest_checkpoint(folder, stored));
  }
  return {{"their version of Plait", PLAIT_VERSION},
          {"their parallel sizes", describe(layout)},
          {"--cp-kv-cache-interleave-size", show(layout.interleave)},
          {"--load-format", stored ? "safetensors" : "dummy"},
          {"their checkpoints, whose digests are", digests},
          {"--hf-overrides", flags.hf_overrides},
          {"--device", show(backend.name())},
          kernels_of(backend),
          {"--quantization", flags.formats.quantization},
          {"--requantize", show(flags.formats.requantize)},
          {"--activation-dtype", flags.formats.bf16_activations ? "bfloat16" : "auto"},
          {"--dtype", show(flags.formats.activations)},
          {"--kv-cache-dtype", show(flags.state.cache)},
          {"--mamba-ssm-cache-dtype", show(flags.state.recurrent)},
          {"--speculative-config", flags.speculation.config},
          {"--no-speculation", show(flags.speculation.off)},
          {"--max-model-len", show(engine.max_model_len)},
          {"--max-num-seqs", show(engine.max_num_seqs)},
          {"--max-num-batched-tokens", show(engine.max_num_batched_tokens)},
          {"--gpu-memory-utilization", show(engine.gpu_memory_utilization)},
          {"--num-gpu-blocks-override", show(engine.num_gpu_blocks_override)},
          {"--enable-prefix-caching", show(engine.enable_prefix_caching)},
          {"--enforce-eager", show(engine.enforce_eager)},
          {"whether they trace", show(flags.watch.trace.writes())},
          {"--check-finite", show(flags.watch.trace.check_finite)},
          {"whether they time steps", show(flags.watch.timing.wanted())},
          {"--seed", show(engine.seed)}};
}

}  // namespace plait
