// From flags to a model on a device: what every subcommand begins with. All throw ConfigError.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "cli/launch.h"
#include "cli/speculation_flags.h"
#include "cli/watched_backend.h"
#include "engine/options.h"
#include "models/load.h"
#include "trace/recorder.h"

namespace plait {

enum class DeviceChoice : uint8_t { kAuto, kCpu, kCuda, kXpu, kReference };

struct ModelFlags {
  std::string model = "Qwen/Qwen3.5-0.8B";
  std::string revision;
  LoadFormat load_format = LoadFormat::kAuto;
  std::string hf_overrides;
  FormatOptions formats;
  StateTypes state;
  SpeculationFlags speculation;

  DeviceChoice device = DeviceChoice::kAuto;
  int threads = 0;  // Of the CPU back end. 0 is every core.
  bool portable_kernels = false;

  EngineOptions engine;
  ParallelFlags parallel;
  WatchFlags watch;
};

// A folder as it is, or a hub name after downloading what the cache lacks.
std::filesystem::path fetch_folder(const std::string& name, const std::string& revision,
                                   bool weights);

// The steps are apart so that whatever else can fail does so before the weights are read.
class Startup {
 public:
  // Opens the device, fetches the model and checks its files. Then it meets the other ranks, if
  // there is a launch, which must outlive it.
  explicit Startup(const ModelFlags& flags, Launch* launch = nullptr);

  const std::filesystem::path& folder() const { return folder_; }
  const ModelInfo& info() const { return loader_.info(); }
  const EngineOptions& engine_options() const { return engine_options_; }
  Backend& backend() { return watched_.outermost(); }
  // For rank 0. Null if nothing is watched.
  std::unique_ptr<trace::Recorder> make_recorder(const ModelFlags& flags);
  // Null with one rank.
  Ranks* ranks() { return launch_ != nullptr ? launch_->ranks() : nullptr; }

  // Reads the weights. The model lasts as long as this object.
  const Model& load();

 private:
  Startup(const ModelFlags& flags, Launch* launch, const SpeculationRequest& speculation);

  Transports connect();

  Launch* launch_;
  std::string name_;
  EngineOptions engine_options_;
  std::unique_ptr<Backend> backend_;
  WatchedBackend watched_;
  std::filesystem::path folder_;
  SpeculationOptions speculation_;
  ModelLoader loader_;
  std::vector<std::unique_ptr<Transport>> transports_;
  std::unique_ptr<Model> model_;
};

}  // namespace plait
