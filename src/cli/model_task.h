// What a model is served for: generating, embedding or scoring.
#pragma once

#include <filesystem>
#include <string>

#include "server/served_model.h"

namespace plait {

enum class RunnerChoice : uint8_t { kAuto, kGenerate, kPooling };

struct TaskFlags {
  RunnerChoice runner = RunnerChoice::kAuto;
  std::string pooler_config;
};

// Sets the task and what goes with it. The tokenizer must have been loaded. Throws ConfigError.
void choose_task(const TaskFlags& flags, const ModelInfo& info, const std::filesystem::path& folder,
                 ServedModel& served);

}  // namespace plait
