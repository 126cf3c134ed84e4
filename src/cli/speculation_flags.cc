#include "cli/speculation_flags.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/format.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/flag_forms.h"
#include "ops/drafts.h"
#include "server/fields.h"

namespace plait {
namespace {

constexpr std::string_view kFlag = "--speculative-config";

DraftMethod method_of(const std::string& name) {
  constexpr std::array<std::pair<std::string_view, DraftMethod>, 9> kMethods{{
      {"mtp", DraftMethod::kMtp},
      {"qwen3_next_mtp", DraftMethod::kMtp},
      {"qwen3_5_mtp", DraftMethod::kMtp},
      {"ngram", DraftMethod::kNgram},
      {"ngram_gpu", DraftMethod::kNgram},
      {"draft_model", DraftMethod::kDraftModel},
      {"eagle3", DraftMethod::kEagle3},
      {"dflash", DraftMethod::kDFlash},
      {"dspark", DraftMethod::kDSpark},
  }};
  for (const auto& [known, method] : kMethods) {
    if (name == known) return method;
  }
  throw RequestError(
      str("the method \"{}\" is not implemented. Use mtp, ngram, draft_model, eagle3, dflash or "
          "dspark.",
          name));
}

void check_keys(const Json& config) {
  const std::vector<std::string> own{"method",           "model",
                                     "revision",         "num_speculative_tokens",
                                     "adaptive",         "prompt_lookup_min",
                                     "prompt_lookup_max"};
  // These only tune vLLM's drafting.
  constexpr std::array kTuning{"attention_backend",
                               "moe_backend",
                               "enforce_eager",
                               "max_model_len",
                               "disable_by_batch_size",
                               "disable_padded_drafter_batch",
                               "draft_sample_method",
                               "draft_tensor_parallel_size",
                               "use_local_argmax_reduction",
                               "num_speculative_tokens_per_batch_size",
                               "enable_adaptive_verification"};
  for (const auto& [key, value] : config.items()) {
    if (std::ranges::count(own, key) > 0) continue;
    if (std::ranges::count(kTuning, key) > 0 ||
        (key == "rejection_sample_method" && value != "synthetic")) {
      log_info("{}: {} tunes vLLM, and has no effect here.", kFlag, key);
      continue;
    }
    const std::string near = nearest_name(key, own);
    throw RequestError(str("`{}` is not implemented. {}", key,
                           near.empty() ? "Drop it." : str("Did you mean `{}`?", near)));
  }
}

SpeculationRequest read_config(const Json& config) {
  check_keys(config);
  Fields fields(config);
  SpeculationRequest request{.model = fields.text("model").value_or(""),
                             .revision = fields.text("revision").value_or(""),
                             .adaptive = fields.boolean("adaptive").value_or(true)};
  std::optional<std::string> method = fields.text("method");
  // vLLM also takes this method's name as the model.
  if (request.model == "ngram" && method_of(method.value_or("ngram")) == DraftMethod::kNgram) {
    method = std::exchange(request.model, {});
  } else if (request.model == "ngram") {
    throw RequestError(
        str("the `model` ngram contradicts the method {}. Drop one of them.", *method));
  }
  SpeculationOptions& options = request.options;
  options.method = method                  ? method_of(*method)
                   : request.model.empty() ? DraftMethod::kMtp
                                           : DraftMethod::kAuto;
  options.drafts = fields.integer("num_speculative_tokens", 1, kMaxDrafts);
  const bool looks_up = options.method == DraftMethod::kNgram;
  if (!request.model.empty() &&
      (looks_up || options.method == DraftMethod::kMtp || options.method == DraftMethod::kDSpark)) {
    throw RequestError(str("the method {} takes no `model`. Drop it.", name_of(options.method)));
  }
  if (request.model.empty() && !request.revision.empty()) {
    throw RequestError("`revision` is that of a `model`. Drop it, or name one.");
  }
  const std::optional<int> least = fields.integer("prompt_lookup_min", 1);
  const std::optional<int> most = fields.integer("prompt_lookup_max", 1);
  if ((least || most) && !looks_up) {
    throw RequestError(
        "prompt_lookup_min and prompt_lookup_max are for the method ngram. Drop them.");
  }
  options.least_match = least.value_or(most.value_or(options.least_match));
  options.most_match = most.value_or(least.value_or(options.most_match));
  return request;
}

}  // namespace

SpeculationRequest read_speculation(const SpeculationFlags& flags) {
  if (flags.config.empty())
    return {{.method = flags.off ? DraftMethod::kNone : DraftMethod::kAuto,
             .or_look_up = flags.or_look_up}};
  if (flags.off)
    throw ConfigError(str("--no-speculation contradicts {}. Drop one of them.", kFlag));
  const Json config = parse_object_flag(kFlag, flags.config);
  try {
    return read_config(config);
  } catch (const RequestError& error) {
    throw ConfigError(str("{}: {}", kFlag, error.what()));
  }
}

}  // namespace plait
