#include "models/load.h"

#include <malloc.h>

#include "base/error.h"
#include "base/format.h"
#include "base/log.h"
#include "models/decoder.h"

namespace plait {

struct ModelLoader::Checked {
  ModelConfig config;
  FormatChoice choice;
  int threads = 0;
  std::unique_ptr<WeightSource> source;
  std::unique_ptr<Model> outline;  // Built without weights.
};

namespace {

ModelConfig read_config(const LoadOptions& options) {
  const std::filesystem::path path = options.folder / "config.json";
  if (std::error_code error; !std::filesystem::exists(path, error) && !error) {
    throw ConfigError(
        str("There is no {}. Name the folder that holds the model's config.json.", path.string()));
  }
  ModelConfig config = read_model_config(path, options.config_overrides);
  config.attention.cache_dtype = options.state.cache;
  config.gated_delta.state_dtype = options.state.recurrent;
  std::string keys;
  for (const std::string& key : config.foreign_keys)
    keys += str("{}{}", keys.empty() ? "" : ", ", key);
  if (!keys.empty()) {
    log_warning("{} has keys that are not settings of {}, and have no effect: {}", path.string(),
                config.family.architecture, keys);
  }
  return config;
}

// Whatever makes the arithmetic differ from what the checkpoint declares.
void report_conversions(const ModelConfig& config, const FormatChoice& choice,
                        const WeightTotals& totals) {
  if (!choice.bf16_activations) {
    for (const std::string& note : config.quantization.notes) log_info("{}", note);
  }
  if (!totals.expanded.empty()) {
    log_info("Expanding {} to BF16, as all embeddings and routers are run ({} quantised in all).",
             totals.expanded.front(), totals.expanded.size());
  }
  if (!choice.target) return;
  if (!choice.from_quantized) {
    log_info("Quantising {} modules to {} at load.", totals.converted, name_of(*choice.target));
  } else if (totals.converted > 0) {
    log_warning("Requantising {} modules to {}, which rounds their weights a second time.",
                totals.converted, name_of(*choice.target));
  } else {
    log_info("--requantize has nothing to convert to {}.", name_of(*choice.target));
  }
}

void require_room(const ModelInfo& info, const Device& device) {
  const MemoryInfo memory = device.memory();
  if (info.weight_bytes <= memory.free_bytes) return;
  throw ConfigError(
      str("The model does not fit: its weights take {}, and {} has {} free of {}. {}",
          format_bytes(info.weight_bytes), device.name(), format_bytes(memory.free_bytes),
          format_bytes(memory.total_bytes),
          info.weight_bytes < memory.total_bytes
              ? "Stop what else is using that memory, or choose a smaller model."
              : "Choose a smaller or more quantised model, or a device with more memory."));
}

}  // namespace

ModelLoader::ModelLoader(const LoadOptions& options) : checked_(std::make_unique<Checked>()) {
  auto& [config, choice, threads, source, outline] = *checked_;
  config = read_config(options);
  choice = choose_formats(options.formats, config.quantization);
  threads = options.threads > 0 ? options.threads : usable_cores();
  source = options.format == LoadFormat::kDummy
               ? make_dummy_weights(options.seed, config.quantization)
               : open_stored_weights(options.folder, config.quantization);
  ModelBuilder builder(config, *source, choice);
  outline = build_decoder(builder);
  report_conversions(config, choice, builder.totals());
}

ModelLoader::~ModelLoader() = default;

const ModelInfo& ModelLoader::info() const { return checked_->outline->info(); }

const StateLayout& ModelLoader::state_layout() const { return checked_->outline->state_layout(); }

std::unique_ptr<Model> ModelLoader::load(Backend& backend, const LoadProgress& on_progress) const {
  require_room(info(), backend.device());
  const auto report = [&](uint64_t done_bytes) {
    if (on_progress) on_progress(done_bytes, info().weight_bytes);
  };
  ThreadPool pool(checked_->threads);
  const ModelBuilder::Destination destination{backend, pool, report};
  ModelBuilder builder(checked_->config, *checked_->source, checked_->choice, &destination);
  std::unique_ptr<Model> model = build_decoder(builder);
  backend.device().synchronize();
  ::malloc_trim(0);  // Converted rows are freed by now, but the allocator would keep their pages.
  return model;
}

}  // namespace plait
