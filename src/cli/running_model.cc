#include "cli/running_model.h"

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/format.h"
#include "base/json.h"
#include "base/log.h"
#include "server/fields.h"

namespace plait {
namespace {

namespace fs = std::filesystem;

Json parse_object_flag(std::string_view flag, const std::string& text) {
  try {
    Json value = parse_json(text);
    if (!value.is_object()) throw Error(str("this is a {}", value.type_name()));
    return value;
  } catch (const Error& error) {
    throw ConfigError(
        str(R"({} takes a JSON object such as '{{"key": 1}}': {}.)", flag, error.what()));
  }
}

ChatTemplate read_template_flag(const std::string& value, const fs::path& folder) {
  // Any template has a brace, and hardly any path does.
  const bool literal = value.find('{') != std::string::npos;
  return ChatTemplate::from_text(literal ? value : read_file(value), folder);
}

void load_text(const RequestFlags& flags, const fs::path& model_folder, ServedModel& served) {
  if (flags.skip_tokenizer_init) return;
  const fs::path folder =
      flags.tokenizer.empty() ? model_folder : fetch_folder(flags.tokenizer, {}, false);
  if (!fs::exists(folder / "tokenizer.json")) {
    throw ConfigError(
        str("{} has no tokenizer.json. Name another folder with --tokenizer, or "
            "serve token ids with --skip-tokenizer-init.",
            folder.string()));
  }
  served.tokenizer = Tokenizer::load(folder);
  served.chat_template = flags.chat_template.empty()
                             ? ChatTemplate::load(folder)
                             : read_template_flag(flags.chat_template, folder);
  if (!flags.default_chat_template_kwargs.empty()) {
    served.template_kwargs = std::make_shared<const Json>(
        parse_object_flag("--default-chat-template-kwargs", flags.default_chat_template_kwargs));
  }
}

void apply_overrides(const std::string& text, GenerationConfig& config) {
  constexpr std::string_view kFlag = "--override-generation-config";
  const Json overrides = parse_object_flag(kFlag, text);
  try {
    Fields fields(overrides);
    for (const auto& [key, value] : overrides.items()) {
      if (key == "temperature") {
        config.temperature = fields.number(key, 0, 2);
      } else if (key == "top_k") {
        config.top_k = fields.integer(key, -1);
      } else if (key == "top_p") {
        config.top_p = fields.number(key, 0, 1);
      } else if (key == "min_p") {
        config.min_p = fields.number(key, 0, 1);
      } else if (key == "max_new_tokens") {
        config.max_new_tokens = fields.integer(key, 1);
      } else if (key == "repetition_penalty" && value == 1) {
        config.repetition_penalty.reset();
      } else {
        throw RequestError(
            str("`{}` is not implemented. The keys are temperature, top_k, top_p, "
                "min_p and max_new_tokens.",
                key));
      }
    }
  } catch (const RequestError& error) {
    throw ConfigError(str("{}: {}", kFlag, error.what()));
  }
}

GenerationConfig choose_defaults(const RequestFlags& flags, const fs::path& folder,
                                 const ServedModel& served) {
  GenerationConfig config = read_generation_config(folder);
  std::vector<int32_t> eos = config.eos_token_ids;
  if (flags.generation_config == "vllm") {
    config = {};
  } else if (flags.generation_config != "auto") {
    if (!fs::exists(fs::path(flags.generation_config) / "generation_config.json")) {
      throw ConfigError(
          str("--generation-config takes auto, vllm, or a folder with a "
              "generation_config.json, and {} is none of these.",
              flags.generation_config));
    }
    config = read_generation_config(flags.generation_config);
    eos.insert(eos.end(), config.eos_token_ids.begin(), config.eos_token_ids.end());
  }
  if (served.tokenizer && served.tokenizer->eos_id()) eos.push_back(*served.tokenizer->eos_id());
  // The model cannot draw an id past its vocabulary, which a cut-down config.json may name.
  std::erase_if(eos, [&](int32_t id) { return id < 0 || id >= served.vocabulary; });
  std::ranges::sort(eos);
  eos.erase(std::ranges::unique(eos).begin(), eos.end());
  config.eos_token_ids = std::move(eos);

  if (!flags.override_generation_config.empty()) {
    apply_overrides(flags.override_generation_config, config);
  }
  if (config.repetition_penalty.value_or(1) != 1) {
    log_warning("The model suggests repetition_penalty {}, which Plait does not implement.",
                *config.repetition_penalty);
  }
  return config;
}

void check_default_sampling(const ServedModel& served) {
  try {
    validate(served.default_sampling());
  } catch (const RequestError& error) {
    throw ConfigError(
        str("A sampling default is wrong: {} Set it with "
            "--override-generation-config.",
            error.what()));
  }
}

void report(const ServedModel& served) {
  const EngineLimits& limits = served.engine->limits();
  log_info("Memory  {}", describe(served.engine->memory()));
  log_info("Limits  {} tokens of context, {} sequences, {} tokens a step", limits.max_model_len,
           limits.max_num_seqs, limits.max_num_batched_tokens);
  const SamplingParams sampling = served.default_sampling();
  log_info("Default temperature {}, top_k {}, top_p {}, min_p {}", sampling.temperature,
           sampling.top_k, sampling.top_p, sampling.min_p);
}

}  // namespace

RunningModel::RunningModel(const ModelFlags& model_flags, const RequestFlags& request_flags,
                           Needs needs)
    : startup_(model_flags),
      served_{.names = request_flags.served_model_names,
              .source = model_flags.model,
              .vocabulary = startup_.info().vocabulary,
              .max_logprobs = request_flags.max_logprobs,
              .shutdown = shutdown_.get_token()} {
  if (served_.names.empty()) served_.names.push_back(model_flags.model);
  load_text(request_flags, startup_.folder(), served_);
  if (needs == Needs::kChatTemplate && !served_.chat_template) {
    throw ConfigError(
        str("{} has no chat template. Give one with --chat-template, or choose an "
            "instruction-tuned model.",
            model_flags.model));
  }
  served_.defaults = choose_defaults(request_flags, startup_.folder(), served_);
  check_default_sampling(served_);

  const Model& model = startup_.load();
  served_.engine = &engine_.emplace(startup_.backend(), model, model_flags.engine);
  report(served_);
}

}  // namespace plait
