// One of the runs that `plait check` compares.
#pragma once

#include <filesystem>
#include <vector>

#include "cli/startup.h"
#include "engine/engine.h"

namespace plait {

// Random tokens that repeat, so that lookups find drafts. They have labels, and no callback.
std::vector<Request> check_requests(const ModelInfo& model, int most_tokens);

struct CheckWay {
  bool graphs = false;
  bool batched = false;  // All at once, in small steps.
  bool cached = false;   // After a first time that is not compared.
  bool speculating = false;
};

struct CheckRun {
  std::vector<std::vector<int32_t>> answers;
  std::string error;  // Of the first request that failed.
  EngineStats stats;
  int graphs = 0;
};

CheckRun run_requests(Startup& startup, const Model& model, ModelFlags flags,
                      const std::vector<Request>& requests, const CheckWay& way,
                      const std::filesystem::path& trace);

}  // namespace plait
