#include "cli/model_task.h"

#include "base/error.h"
#include "base/format.h"
#include "base/json.h"
#include "cli/flag_forms.h"

namespace plait {
namespace {

// Sentence Transformers keeps a model's pooling here.
constexpr const char* kPoolingFile = "1_Pooling/config.json";

Pooling pooling_of_flag(const std::string& text) {
  Pooling pooling = Pooling::kLast;
  const Json config = parse_object_flag("--pooler-config", text);
  for (const auto& [key, value] : config.items()) {
    if (key == "pooling_type" && (value == "LAST" || value == "MEAN")) {
      pooling = value == "MEAN" ? Pooling::kMean : Pooling::kLast;
    } else if (key != "normalize" || value != true) {
      throw ConfigError(
          str(R"(--pooler-config takes a pooling_type of "LAST" or "MEAN", and not {}: {}.)", key,
              value.dump()));
    }
  }
  return pooling;
}

Pooling pooling_of_file(const std::filesystem::path& path) {
  const Json config = read_json_file(path);
  for (const auto& [key, value] : config.items()) {
    if (value != true || !key.starts_with("pooling_mode_")) continue;
    if (key == "pooling_mode_lasttoken") return Pooling::kLast;
    if (key == "pooling_mode_mean_tokens") return Pooling::kMean;
  }
  throw ConfigError(
      str("{} asks for neither last-token nor mean pooling. Choose one with --pooler-config.",
          path.string()));
}

}  // namespace

void choose_task(const TaskFlags& flags, const ModelInfo& info, const std::filesystem::path& folder,
                 ServedModel& served) {
  const bool scores = !info.classifier_tokens.empty();
  const bool described = std::filesystem::exists(folder / kPoolingFile);
  if (flags.runner == RunnerChoice::kGenerate && (scores || !info.has_head)) {
    throw ConfigError("This model cannot generate text. Drop --runner generate.");
  }
  const bool pools = flags.runner == RunnerChoice::kAuto ? described || !info.has_head
                                                         : flags.runner == RunnerChoice::kPooling;
  served.task = scores ? Task::kScore : pools ? Task::kEmbed : Task::kGenerate;
  if (!flags.pooler_config.empty()) {
    if (served.task != Task::kEmbed)
      throw ConfigError("--pooler-config is for embeddings. Drop it, or add --runner pooling.");
    served.pooling = pooling_of_flag(flags.pooler_config);
  } else if (served.task == Task::kEmbed && described) {
    served.pooling = pooling_of_file(folder / kPoolingFile);
  }
  for (const std::string& text : info.classifier_tokens) {
    const std::optional<int32_t> token =
        served.tokenizer ? served.tokenizer->token_id(text) : std::nullopt;
    if (!token)
      throw ConfigError(
          str("classifier_from_token names \"{}\", which is not a token of the tokenizer.", text));
    served.classifier_tokens.push_back(*token);
  }
}

}  // namespace plait
