#include "engine/rig.h"

#include <array>
#include <bit>
#include <utility>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/xpu/backend.h"
#include "base/format.h"
#include "base/hash.h"
#include "models/load.h"
#include "support/paths.h"

namespace plait::test {
namespace {

constexpr std::string_view kHybridMoeFp8 = R"({
  "architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe",
  "text_config": {
    "model_type": "qwen3_5_moe_text", "vocab_size": 1003, "max_position_embeddings": 2048,
    "hidden_size": 256, "hidden_act": "silu", "rms_norm_eps": 1e-6, "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "attn_output_gate": true,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.25},
    "linear_conv_kernel_dim": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128, "tie_word_embeddings": false},
  "quantization_config": {
    "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", "mlp.gate", "shared_expert_gate", "in_proj_a", "in_proj_b"]}
})";

constexpr std::string_view kDenseBf16 = R"({
  "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 1003,
  "max_position_embeddings": 2048, "hidden_size": 192, "intermediate_size": 320,
  "hidden_act": "silu", "rms_norm_eps": 1e-5, "num_hidden_layers": 2, "num_attention_heads": 3,
  "num_key_value_heads": 1, "head_dim": 64, "rope_theta": 10000, "tie_word_embeddings": false
})";

// Every kind of layer. The last three run only the 118 rows before a wanted one.
constexpr std::string_view kDeepSeek = R"({
  "architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41",
  "text_config": {
    "model_type": "deepseek_v41_text", "vocab_size": 1003, "max_position_embeddings": 2048,
    "hidden_size": 96, "rms_norm_eps": 1e-20, "num_hidden_layers": 5, "num_attention_heads": 2,
    "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32,
    "sliding_window": 40, "rope_theta": 1000, "compress_rope_theta": 5000,
    "compress_ratios": [0, 2, 1, 1, 1, 0, 0], "kv_source_layer_ids": [1, 2],
    "index_source_layer_ids": [1, 2, 4], "index_n_heads": 3, "index_head_dim": 128, "index_topk": 9,
    "candidate_source_layer_id": 2, "candidate_topk_blocks": 5, "candidate_block_size": 8,
    "hc_mult": 4, "hc_sinkhorn_iters": 5, "hc_eps": 1e-6,
    "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5, "swiglu_limit": 10,
    "engram_layer_ids": [1, 2], "engram_num_embeddings": [420, 508], "engram_max_ngram_size": 3,
    "engram_n_heads": 2, "engram_head_dim": 32, "engram_vocab_size": 100,
    "engram_compressed_vocab_size": 700, "engram_pad_token_id": 2,
    "num_nextn_predict_layers": 2, "dspark_block_size": 5, "dspark_markov_rank": 32,
    "dspark_noise_token_id": 1000, "dspark_target_layer_ids": [1, 4],
    "dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 2},
  "quantization_config": {
    "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32],
    "scale_fmt": "ue8m0", "expert_dtype": "fp4"}
})";

bool is_cuda(Target target) { return target == Target::kCuda || target == Target::kCudaPortable; }

std::unique_ptr<Backend> open_backend(Target target, int threads) {
#ifdef PLAIT_WITH_CUDA
  if (is_cuda(target)) return cuda::make_backend({.portable = target == Target::kCudaPortable});
#endif
  if (target == Target::kXpu) return xpu::make_backend();
  return cpu::make_backend({.threads = threads});
}

bool same_bits(const TokenLogprob& a, const TokenLogprob& b) {
  return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b);
}

std::string first_difference(std::string_view what, const std::vector<TokenScore>& a,
                             const std::vector<TokenScore>& b) {
  if (a.size() != b.size()) return str("{} {}s against {}", a.size(), what, b.size());
  for (size_t i = 0; i < a.size(); ++i) {
    if (same_bits(a[i].actual, b[i].actual) && a[i].rank == b[i].rank &&
        std::equal(a[i].top, a[i].top + a[i].top_count, b[i].top, b[i].top + b[i].top_count,
                   same_bits)) {
      continue;
    }
    return str("{} {}: token {} at {} against token {} at {}", what, i, a[i].actual.token,
               a[i].actual.logprob, b[i].actual.token, b[i].actual.logprob);
  }
  return {};
}

}  // namespace

std::string name_of(Target target) {
  return std::array{"cpu", "cpu_as_gpu", "cuda", "portable", "xpu"}.at(static_cast<size_t>(target));
}

std::string name_of(TinyModel tiny) {
  return std::array{"hybrid_moe_fp8", "dense_bf16", "deepseek"}.at(static_cast<size_t>(tiny));
}

std::optional<std::string> why_unavailable(Target target, TinyModel tiny) {
  if (target == Target::kXpu) {
    return tiny == TinyModel::kDeepSeek ? "DeepSeek-V4.1 does not run on xpu."
                                        : xpu::unavailable_reason();
  }
  if (!is_cuda(target)) return std::nullopt;
#ifdef PLAIT_WITH_CUDA
  return cuda::unavailable_reason();
#else
  return "This build has no CUDA.";
#endif
}

std::string_view config_of(TinyModel tiny) {
  return std::array{kHybridMoeFp8, kDenseBf16, kDeepSeek}.at(static_cast<size_t>(tiny));
}

Rig::Rig(Target target, TinyModel tiny, int threads, const TinyDrafter& drafter)
    : inner(open_backend(target, threads)), backend(*inner) {
  backend.device().pose_as_gpu = target == Target::kCpuAsGpu;
  // The prefix cache takes what there is, and the test device writes to all of it.
  backend.device().claimed_memory = {
      .total_bytes = size_t{inner->device().runs_on_cpu() ? 192U : 1536U} << 20,
      .free_bytes = size_t{2} << 30};
  const TempDir folder;
  folder.write("config.json", config_of(tiny));
  SpeculationOptions speculation{
      .method = drafter.method, .drafts = drafter.drafts, .least_match = 1};
  if (!drafter.config.empty()) {
    speculation.folder = folder.write("drafter/config.json", drafter.config).parent_path();
  }
  model = load_model(
      {.folder = folder.path(), .format = LoadFormat::kDummy, .speculation = speculation}, *inner);
}

std::string first_difference(const Transcript& a, const Transcript& b) {
  if (a.error != b.error) return str("error '{}' against '{}'", a.error, b.error);
  std::string found = first_difference("prompt score", a.prompt_scores, b.prompt_scores);
  if (found.empty()) found = first_difference("score", a.scores, b.scores);
  if (found.empty() && a.tokens != b.tokens) found = "the tokens";
  if (found.empty() && a.finish != b.finish) found = "the finish reason";
  return found;
}

Request random_request(int prompt_tokens, int max_tokens, const SamplingParams& sampling) {
  Request request{.sampling = sampling, .max_tokens = max_tokens};
  const uint64_t key = keyed_bits(prompt_tokens, sampling.seed.value_or(0));
  for (int i = 0; i < prompt_tokens; ++i) {
    request.prompt.push_back(static_cast<int32_t>(keyed_bits(key, i) % kVocabulary));
  }
  return request;
}

std::future<Transcript> record(Request& request) {
  const auto promise = std::make_shared<std::promise<Transcript>>();
  request.on_output = [promise, own = std::move(request.on_output),
                       seen = Transcript()](const Output& output) mutable {
    if (own) own(output);
    if (output.token) seen.tokens.push_back(*output.token);
    if (output.score != nullptr) seen.scores.push_back(*output.score);
    seen.prompt_scores.insert(seen.prompt_scores.end(), output.prompt_scores.begin(),
                              output.prompt_scores.end());
    if (!output.finish) return;
    seen.finish = *output.finish;
    seen.error = output.error;
    promise->set_value(seen);
  };
  return promise->get_future();
}

std::vector<Transcript> run_together(Engine& engine, std::vector<Request> requests) {
  std::vector<std::future<Transcript>> futures(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) futures[i] = record(requests[i]);
  engine.submit_all(std::move(requests));
  std::vector<Transcript> transcripts(futures.size());
  for (size_t i = 0; i < futures.size(); ++i) transcripts[i] = futures[i].get();
  return transcripts;
}

Transcript run_alone(Engine& engine, const Request& request) {
  return run_together(engine, {request}).front();
}

}  // namespace plait::test
