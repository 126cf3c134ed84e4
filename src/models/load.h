// From a Hugging Face folder to a model on a device.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "models/drafters/options.h"
#include "models/format_choice.h"
#include "models/model.h"

namespace plait {

enum class LoadFormat : uint8_t {
  kAuto,   // The folder's safetensors files.
  kDummy,  // Seeded random weights in the shapes and formats of the config, and no tensors read.
};

// What sequences keep between steps.
struct StateTypes {
  std::optional<DType> cache;     // See AttentionShape. Absent: the model's own.
  DType recurrent = DType::kF32;  // See GatedDeltaShape.
};

struct LoadOptions {
  std::filesystem::path folder;
  LoadFormat format = LoadFormat::kAuto;
  uint64_t seed = 0;             // Of dummy weights.
  std::string config_overrides;  // A JSON object merged into config.json, or empty.
  FormatOptions formats;
  StateTypes state;
  int threads = 0;  // That convert weights. 0 is every core.
  SpeculationOptions speculation;
  Layout layout;
  int rank = 0;
};

using LoadProgress = std::function<void(uint64_t done_bytes, uint64_t total_bytes)>;

// A folder that has been checked but not read: its size and its state are known, and no device has
// been touched.
class ModelLoader {
 public:
  // Reads config.json and the files' headers. Throws ConfigError for an unknown architecture or
  // setting, a cut file, a tensor that is missing, misshapen or unexplained, and a layout that does
  // not divide the model.
  explicit ModelLoader(const LoadOptions& options);
  ~ModelLoader();

  // The same as the loaded model's.
  const ModelInfo& info() const;
  const StateLayout& state_layout() const;

  // Throws ConfigError, before reading any weight, if they do not fit in the device's free memory.
  // The model outlives the loader, and must not outlive the back end or the transports.
  std::unique_ptr<Model> load(Backend& backend, const LoadProgress& on_progress = {},
                              const Transports& transports = {}) const;

 private:
  struct Checked;
  std::unique_ptr<Checked> checked_;
};

inline std::unique_ptr<Model> load_model(const LoadOptions& options, Backend& backend) {
  return ModelLoader(options).load(backend);
}

}  // namespace plait
