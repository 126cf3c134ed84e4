#include "models/load.h"

#include <malloc.h>

#include "base/error.h"
#include "base/format.h"
#include "base/log.h"
#include "models/deepseek/model.h"
#include "models/language_model.h"
#include "parallel/divisible.h"

namespace plait {

struct ModelLoader::Checked {
  ModelConfig config;
  FormatChoice choice;
  int threads = 0;
  std::unique_ptr<WeightSource> source;
  DrafterChoice drafter;
  Layout layout;
  int rank = 0;
  // Both are built without weights.
  std::unique_ptr<Model> whole;
  std::unique_ptr<Model> own;

  const Model& outline() const { return own ? *own : *whole; }

  std::unique_ptr<Model> build(ModelBuilder& builder) const {
    return (config.deepseek ? deepseek::build_model : build_model)(builder, drafter);
  }

  std::unique_ptr<Model> build(const Shard& shard,
                               const ModelBuilder::Destination* destination = nullptr) const {
    ModelBuilder builder(config, *source, choice, destination, shard);
    builder.set_whole(whole->info());
    return build(builder);
  }
};

namespace {

void report_foreign_keys(const std::filesystem::path& folder, const ModelConfig& config) {
  std::string keys;
  for (const std::string& key : config.foreign_keys)
    keys += str("{}{}", keys.empty() ? "" : ", ", key);
  if (!keys.empty()) {
    log_warning("{} has keys that are not settings of {}, and have no effect: {}",
                (folder / "config.json").string(), config.family.architecture, keys);
  }
}

ModelConfig read_config(const LoadOptions& options) {
  const std::filesystem::path path = options.folder / "config.json";
  if (std::error_code error; !std::filesystem::exists(path, error) && !error) {
    throw ConfigError(
        str("There is no {}. Name the folder that holds the model's config.json.", path.string()));
  }
  ModelConfig config = read_model_config(path, options.config_overrides);
  if (config.deepseek) {
    deepseek::settle(options, config.vocabulary, *config.deepseek);
  } else if (options.formats.activations != DType::kBF16) {
    throw ConfigError("--dtype float32 is only for checking DeepSeek-V4.1. Drop the flag.");
  }
  config.attention.cache_dtype = options.state.cache.value_or(DType::kBF16);
  config.gated_delta.state_dtype = options.state.recurrent;
  report_foreign_keys(options.folder, config);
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

void require_kernels(const ModelInfo& info, const Backend& backend) {
  for (const MatrixShape& shape : info.formats) {
    if (backend.multiplies(shape)) continue;
    throw ConfigError(str(
        "--device {} has no kernels for this model's weights ({}). Use a release in "
        "another format or --device {}.",
        backend.name(), describe_format(shape),
        shape.e5m2 ? "xpu, or convert them with --quantization int8 --requantize" : "cpu or cuda"));
  }
}

void require_room(const ModelInfo& info, const Device& device) {
  const MemoryInfo memory = device.memory();
  if (info.weight_bytes <= memory.free_bytes) return;
  throw ConfigError(str(
      "The model does not fit: its weights take {}, and {} has {} free of {}. {}",
      format_bytes(info.weight_bytes), device.name(), format_bytes(memory.free_bytes),
      format_bytes(memory.total_bytes),
      info.weight_bytes < memory.total_bytes
          ? "Stop what else is using that memory, or choose a smaller model."
          : "Choose a smaller or more quantised model, or split it with --tensor-parallel-size."));
}

}  // namespace

ModelLoader::ModelLoader(const LoadOptions& options) : checked_(std::make_unique<Checked>()) {
  Checked& model = *checked_;
  model.config = read_config(options);
  model.choice = choose_formats(options.formats, model.config.quantization);
  model.threads = options.threads > 0 ? options.threads : usable_cores();
  const auto open = [&](const std::filesystem::path& folder, const Quantization& declared) {
    return options.format == LoadFormat::kDummy ? make_dummy_weights(options.seed, declared)
                                                : open_stored_weights(folder, declared);
  };
  model.source = open(options.folder, model.config.quantization);
  const auto outline_with = [&](const SpeculationOptions& speculation) {
    model.drafter = choose_drafter(speculation, model.config, *model.source, open);
    model.config.gated_delta.drafts = model.drafter.drafts;
    ModelBuilder builder(model.config, *model.source, model.choice);
    model.whole = model.build(builder);
    report_conversions(model.config, model.choice, builder.totals());
  };

  const SpeculationOptions& asked = options.speculation;
  try {
    outline_with(asked);
  } catch (const ConfigError& error) {
    // A head that nobody asked for is no reason to refuse the model.
    if (asked.method != DraftMethod::kAuto || !asked.folder.empty()) throw;
    outline_with({});
    log_warning("Speculation is off, since the MTP head cannot be used: {}", error.what());
  }
  report_foreign_keys(asked.folder, model.drafter.config.model);

  model.layout = options.layout;
  model.rank = options.rank;
  if (model.layout.replica_ranks() == 1) return;
  require_divisible(model.layout,
                    [&](const Layout& layout, int rank) { model.build(Shard::of(layout, rank)); });
  model.own = model.build(Shard::of(model.layout, model.rank));
}

ModelLoader::~ModelLoader() = default;

const ModelInfo& ModelLoader::info() const { return checked_->outline().info(); }

const StateLayout& ModelLoader::state_layout() const { return checked_->outline().state_layout(); }

std::unique_ptr<Model> ModelLoader::load(Backend& backend, const LoadProgress& on_progress,
                                         const Transports& transports) const {
  require_kernels(info(), backend);
  require_room(info(), backend.device());
  const auto report = [&](uint64_t done_bytes) {
    if (on_progress) on_progress(done_bytes, info().weight_bytes);
  };
  ThreadPool pool(checked_->threads);
  const ModelBuilder::Destination destination{backend, pool, report};
  std::unique_ptr<Model> model =
      checked_->build(Shard::of(checked_->layout, checked_->rank, transports), &destination);
  backend.device().synchronize();
  ::malloc_trim(0);  // Converted rows are freed by now, but the allocator would keep their pages.
  return model;
}

}  // namespace plait
