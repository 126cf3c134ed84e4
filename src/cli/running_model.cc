#include "cli/running_model.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/format.h"
#include "base/json.h"
#include "base/log.h"
#include "base/path.h"
#include "cli/chat_choice.h"
#include "cli/flag_forms.h"
#include "server/fields.h"

namespace plait {
namespace {

namespace fs = std::filesystem;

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
  served.tokenizer_folder = folder;
  served.grammars = std::make_shared<GrammarCompiler>(*served.tokenizer, served.vocabulary);
  choose_chat(flags, model_folder, served);
}

void check_reasoning_config(const std::string& text) {
  if (text.empty()) return;
  const Json config = parse_object_flag("--reasoning-config", text);
  for (const auto& [key, value] : config.items()) {
    if (key == "reasoning_start_str" ? value == kThinkOpen
                                     : key == "reasoning_end_str" && value == kThinkClose)
      continue;
    throw ConfigError(str(
        "--reasoning-config sets {} to {}, but Plait's markers are <think> and </think>. Drop it.",
        key, value.dump()));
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
      } else if (key == "repetition_penalty") {
        config.repetition_penalty = fields.number(key, 0, 1e6);
      } else {
        throw RequestError(
            str("`{}` is not implemented. The keys are temperature, top_k, top_p, "
                "min_p, repetition_penalty and max_new_tokens.",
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
    const fs::path other = expand_home(flags.generation_config);
    if (!fs::exists(other / "generation_config.json")) {
      throw ConfigError(
          str("--generation-config takes auto, vllm, or a folder with a "
              "generation_config.json, and {} is none of these.",
              flags.generation_config));
    }
    config = read_generation_config(other);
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
  if (served.task != Task::kGenerate) {
    log_info("Task    {}", served.task == Task::kScore        ? "scores"
                           : served.pooling == Pooling::kMean ? "embeddings, the mean of all tokens"
                                                              : "embeddings, of the last token");
    return;
  }
  const SamplingParams sampling = served.default_sampling();
  log_info("Default temperature {}, top_k {}, top_p {}, min_p {}, repetition_penalty {}",
           sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p,
           sampling.repetition_penalty);
  constexpr std::array kReasoning{"none", "qwen3", "deepseek_r1", "deepseek_v41"};
  constexpr std::array kTools{"none", "hermes", "qwen3_xml", "llama3_json", "deepseek_v41"};
  log_info("Parsers {} for reasoning, {} for tool calls",
           kReasoning.at(static_cast<size_t>(served.reasoning_format)),
           kTools.at(static_cast<size_t>(served.tool_format)));
}

}  // namespace

RunningModel::RunningModel(const ModelFlags& model_flags, const RequestFlags& request_flags,
                           Needs needs, Launch& launch)
    : startup_(model_flags, &launch),
      served_{.names = request_flags.served_model_names,
              .source = model_flags.model,
              .vocabulary = startup_.info().vocabulary,
              .hidden = startup_.info().hidden,
              .options = request_flags.api,
              .shutdown = shutdown_.get_token()} {
  if (served_.names.empty()) served_.names.push_back(model_flags.model);
  load_text(request_flags, startup_.folder(), served_);
  check_reasoning_config(request_flags.reasoning_config);
  choose_task(request_flags.task, startup_.info(), startup_.folder(), served_);
  if (served_.task != Task::kGenerate && !model_flags.speculation.config.empty()) {
    throw ConfigError(
        "--speculative-config is for generating text, which this run does not. Drop it.");
  }
  // A reranker's own template is for chat, and not for pairs.
  if (served_.task != Task::kGenerate && request_flags.chat_template.empty()) served_.chat.reset();
  if (needs == Needs::kChatTemplate && !served_.chat) {
    throw ConfigError(
        str("{} has no chat template. Give one with --chat-template, or choose an "
            "instruction-tuned model.",
            model_flags.model));
  }
  served_.defaults = choose_defaults(request_flags, startup_.folder(), served_);
  check_default_sampling(served_);

  recorder_ = startup_.make_recorder(model_flags);
  served_.recorder = recorder_.get();
  if (const trace::TraceOptions& trace = model_flags.watch.trace; trace.writes()) {
    log_warning("{} will hold prompts and answers, so only its owner can read it.",
                trace.file.string());
  }
  const Model& model = startup_.load();
  EngineOptions options = startup_.engine_options();
  options.pooling = served_.task == Task::kEmbed;
  served_.engine = &engine_.emplace(startup_.backend(), model, options, nullptr, startup_.ranks(),
                                    recorder_.get());
  served_.metrics = std::make_shared<Metrics>(served_.names.front(), *engine_);
  report(served_);
}

}  // namespace plait
