#include "cli/startup.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <optional>
#include <thread>
#include <utility>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "backends/xpu/backend.h"
#include "base/error.h"
#include "base/format.h"
#include "base/json.h"
#include "base/log.h"
#include "base/thread_pool.h"
#include "cli/fingerprint.h"
#include "cli/hub_settings.h"
#include "cli/progress_bar.h"
#include "cli/trace_header.h"

namespace plait {
namespace {

#ifdef PLAIT_WITH_CUDA
std::optional<std::string> why_no_gpu() { return cuda::unavailable_reason(); }
std::unique_ptr<Backend> open_gpu(const ModelFlags& flags, const Launch* launch) {
  const bool chooses = launch != nullptr && !why_no_gpu();
  const bool shared = chooses && flags.parallel.ranks_per_gpu > 1;
  if (shared) {
    // NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    setenv("NCCL_HOSTID", str("plait-rank-{}", launch->rank()).c_str(), 1);
    if (flags.parallel.nodes == 1) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  }
  return cuda::make_backend(
      {.portable = flags.portable_kernels,
       .device = chooses ? launch->choose_gpu(cuda::visible_devices(), "CUDA_VISIBLE_DEVICES") : 0,
       .shared = shared});
}

// The first of a group names it, and rank 0 passes all names on.
std::unique_ptr<Transport> join_gpus(Backend& backend, Ranks& ranks, Axis axis) {
  const Members members = ranks.layout().members(axis, ranks.rank());
  Message all;
  for (Message& name :
       ranks.gather(Message::of(members.first == ranks.rank() ? cuda::name_group() : "")))
    all.put(name.take<std::string>());
  all = ranks.broadcast(std::move(all));
  std::string name;
  for (int rank = 0; rank <= members.first; ++rank) all.get(name);
  return cuda::join_group(backend, name, members.size, members.place_of(ranks.rank()));
}
#else
std::optional<std::string> why_no_gpu() {
  return "this binary was built without CUDA; for a GPU, build it with ./run --cuda build";
}
std::unique_ptr<Backend> open_gpu(const ModelFlags&, const Launch*) {
  throw ConfigError(str("Cannot use CUDA: {}.", *why_no_gpu()));
}
std::unique_ptr<Transport> join_gpus(Backend&, Ranks&, Axis) { return nullptr; }
#endif

// All ranks share SYCL's CPU device.
std::unique_ptr<Backend> open_xpu(const ModelFlags& flags, const Launch* launch) {
  if (flags.parallel.layout.context > 1) {
    throw ConfigError(
        "--decode-context-parallel-size does not run on --device xpu. Drop the flag.");
  }
  const int gpus = launch != nullptr ? xpu::visible_gpus() : 0;
  return xpu::make_backend({.portable = flags.portable_kernels,
                            .device = gpus > 0 ? launch->choose_gpu(gpus, "ZE_AFFINITY_MASK") : 0});
}

std::unique_ptr<Transport> join_group(Backend& backend, Launch& launch, Axis axis) {
  if (backend.device().is_host()) return launch.join_group(axis);
  if (backend.name() == "cuda") return join_gpus(backend, *launch.ranks(), axis);
  const Members members = launch.layout().members(axis, launch.rank());
  return xpu::join_group(backend, launch.join_group(axis), members.size,
                         members.place_of(launch.rank()));
}

DeviceChoice settle_device(DeviceChoice choice) {
  if (choice != DeviceChoice::kAuto) return choice;
  const std::optional<std::string> reason = why_no_gpu();
  if (!reason) return DeviceChoice::kCuda;
  const std::optional<std::string> no_intel_gpu = xpu::why_no_gpu();
  if (!no_intel_gpu) return DeviceChoice::kXpu;
  log_info("Using the CPU: {}. For an Intel GPU: {}", *reason, *no_intel_gpu);
  return DeviceChoice::kCpu;
}

int threads_of(const ModelFlags& flags, const Launch* launch) {
  // A launcher that binds each process to its own cores has shared them out already.
  const bool shared =
      launch != nullptr && (!launch->started_apart() ||
                            std::cmp_equal(usable_cores(), std::thread::hardware_concurrency()));
  return flags.threads > 0 ? flags.threads
                           : std::max(1, usable_cores() / (shared ? launch->on_host().size : 1));
}

bool is_gpu(DeviceChoice device) {
  return device == DeviceChoice::kCuda || device == DeviceChoice::kXpu;
}

void check_ranks(const ModelFlags& flags, DeviceChoice device) {
  const ParallelFlags& parallel = flags.parallel;
  if (device != DeviceChoice::kCuda && parallel.nodes > 1 && parallel.layout.replica_ranks() > 1) {
    throw ConfigError(
        "--nnodes splits a model only among GPUs of NVIDIA's. Start other ranks on several hosts "
        "with mpirun or srun.");
  }
  if (parallel.ranks_per_gpu > 1 && (!is_gpu(device) || parallel.layout.ranks() == 1)) {
    throw ConfigError("--ranks-per-gpu is for several ranks on GPUs. Drop the flag.");
  }
  if (flags.engine.kv_offloading_size > 0 && parallel.layout.ranks() > 1) {
    throw ConfigError("--kv-offloading-size is not implemented for several ranks. Drop the flag.");
  }
}

std::unique_ptr<Backend> open_backend(const ModelFlags& flags, const Launch* launch) {
  const DeviceChoice device = settle_device(flags.device);
  check_ranks(flags, device);
  if (flags.threads > 0 && device != DeviceChoice::kCpu) {
    throw ConfigError("--threads is for the CPU back end. Drop it, or add --device cpu.");
  }
  if (flags.portable_kernels && !is_gpu(device)) {
    throw ConfigError("--portable-kernels is for a GPU, and this run has none. Drop the flag.");
  }
  if (flags.formats.activations != DType::kBF16 && device != DeviceChoice::kReference) {
    throw ConfigError(
        "--dtype float32 is for --device reference: elsewhere activations are BF16. Drop the "
        "flag.");
  }
  if (device == DeviceChoice::kCuda) return open_gpu(flags, launch);
  if (device == DeviceChoice::kXpu) return open_xpu(flags, launch);
  if (device == DeviceChoice::kReference) return reference::make_backend();
  return cpu::make_backend({.threads = threads_of(flags, launch)});
}

SpeculationOptions fetch_drafter(const ModelFlags& flags, const SpeculationRequest& request) {
  SpeculationOptions options = request.options;
  if (!request.model.empty()) {
    options.folder =
        fetch_folder(request.model, request.revision, flags.load_format != LoadFormat::kDummy);
  }
  return options;
}

}  // namespace

std::filesystem::path fetch_folder(const std::string& name, const std::string& revision,
                                   bool weights) {
  return resolve_model({.model = name, .revision = revision, .weights = weights},
                       hub_settings_from_environment(), download_progress_bar());
}

Startup::Startup(const ModelFlags& flags, Launch* launch)
    : Startup(flags, launch, read_speculation(flags.speculation)) {}

Startup::Startup(const ModelFlags& flags, Launch* launch, const SpeculationRequest& speculation)
    : launch_(launch),
      name_(flags.model),
      engine_options_(flags.engine),
      backend_(open_backend(flags, launch)),
      watched_(*backend_, flags.watch, flags.parallel.layout,
               launch != nullptr ? launch->rank() : 0),
      folder_(fetch_folder(flags.model, flags.revision, flags.load_format != LoadFormat::kDummy)),
      speculation_(fetch_drafter(flags, speculation)),
      loader_({.folder = folder_,
               .format = flags.load_format,
               .config_overrides = flags.hf_overrides,
               .formats = flags.formats,
               .state = flags.state,
               .threads = threads_of(flags, launch),
               .speculation = speculation_,
               .layout = flags.parallel.layout,
               .rank = launch != nullptr ? launch->rank() : 0}) {
  check(flags.watch.trace.filter, info(), flags.parallel.layout.ranks());
  engine_options_.adaptive_drafts = speculation.adaptive;
  if (backend_->name() == "xpu" && std::ranges::any_of(info().formats, &MatrixShape::microscaled)) {
    throw ConfigError(
        str("{} does not run on --device xpu. Use --device cpu or cuda.", info().architecture));
  }
  if (launch != nullptr) {
    engine_options_.gpu_memory_utilization /=
        backend_->device().runs_on_cpu() ? launch->on_host().size : flags.parallel.ranks_per_gpu;
    launch->join(launch->started_apart()
                     ? fingerprint_of(flags, *backend_, std::array{folder_, speculation_.folder})
                     : Fingerprint{kernels_of(*backend_)});
  }
  if (flags.load_format == LoadFormat::kDummy) {
    log_warning("The weights are random (--load-format dummy), so answers mean nothing.");
  }
}

std::unique_ptr<trace::Recorder> Startup::make_recorder(const ModelFlags& flags) {
  const auto& [trace, timing, forced] = flags.watch;
  if (!trace.wanted() && !timing.wanted()) return nullptr;
  Json about = describe_run(flags, info(), *backend_);
  if (forced) about["replays"] = true;
  return std::make_unique<trace::Recorder>(trace, timing, about);
}

Transports Startup::connect() {
  Transports transports{};
  for (const Axis axis : kAxes) {
    if (ranks() == nullptr || launch_->layout().members(axis, 0).size == 1) continue;
    transports_.push_back(join_group(*backend_, *launch_, axis));
    transports.at(static_cast<size_t>(axis)) = transports_.back().get();
  }
  return transports;
}

const Model& Startup::load() {
  using Clock = std::chrono::steady_clock;
  constexpr auto kReportEvery = std::chrono::seconds(5);

  log_info("Model   {}: {}, {}", name_, info().architecture, info().summary);
  if (info().most_drafts > 0) log_info("Drafter {}", info().drafter_summary);
  log_info("Device  {} ({})", backend_->device().name(), backend_->name());
  if (ranks() != nullptr) {
    log_info("Ranks   {} ({}). Memory is reported for rank 0", launch_->layout().ranks(),
             describe(launch_->layout()));
  }
  for (const MatrixShape& shape : info().formats) {
    log_info("Format  {}: {}", describe_format(shape), backend_->describe_kernel(shape));
  }
  const Clock::time_point start = Clock::now();
  Clock::time_point reported = start;
  const auto report = [&](uint64_t done_bytes, uint64_t total_bytes) {
    if (Clock::now() - reported < kReportEvery) return;
    reported = Clock::now();
    log_info("Loading {} of {}", format_bytes(done_bytes), format_bytes(total_bytes));
  };
  model_ = loader_.load(*backend_, report, connect());
  log_info("Loaded  {} in {:.1f} s", format_bytes(info().weight_bytes),
           std::chrono::duration<double>(Clock::now() - start).count());
  return *model_;
}

}  // namespace plait
