#include "backends/xpu/backend.h"

#include <dlfcn.h>

#include <filesystem>

#include "backends/xpu/module.h"
#include "backends/xpu/self_check.h"
#include "base/format.h"
#include "base/log.h"

namespace plait::xpu {
namespace {

namespace fs = std::filesystem;

constexpr const char* kInstallDriver =
    "install Intel's compute runtime for Level Zero (libze-intel-gpu1 on Debian and Ubuntu)";

struct Loaded {
  const Module* module = nullptr;
  std::string failure;  // With the cure, if that is null.
};

// It is never unloaded, since the runtime's threads outlive its last queue.
const Loaded& loaded() {
  static const Loaded kLoaded = []() -> Loaded {
    const fs::path path = fs::read_symlink("/proc/self/exe").replace_filename("libplait_xpu.so");
    if (!fs::exists(path))
      return {.failure = str("there is no {}; build it with ./run --xpu build", path.string())};
    void* module = dlopen(path.c_str(), RTLD_NOW);
    void* entry = module == nullptr ? nullptr : dlsym(module, "plait_xpu_module");
    if (entry == nullptr) {
      return {.failure =
                  str("its module cannot be loaded ({}); ./run --xpu build installs the SYCL "
                      "runtime and builds the module again",
                      dlerror())};
    }
    return {reinterpret_cast<decltype(&plait_xpu_module)>(entry)()};
  }();
  return kLoaded;
}

// `check` gives what is wrong. A driver may also refuse the feature outright.
template <typename Check>
bool passes(std::string_view feature, const Card& card, const Check& check) {
  std::optional<std::string> fault;
  try {
    fault = check();
  } catch (const DeviceError& error) {
    fault = error.what();
  }
  if (fault) {
    log_warning("Not using the {} of {}, which failed their check: {}. A newer driver may help.",
                feature, card.name, *fault);
  }
  return !fault;
}

}  // namespace

std::optional<std::string> why_no_gpu() {
  // This spares most machines the runtime's start. The second is WSL's.
  if (!fs::exists("/dev/dri") && !fs::exists("/dev/dxg"))
    return "there is no /dev/dri; load the xe kernel driver, and pass that folder to a container";
  if (loaded().module == nullptr) return loaded().failure;
  if (visible_gpus() > 0) return std::nullopt;
  return str("SYCL finds no Intel GPU; {}, join the render group, and check ZE_AFFINITY_MASK",
             kInstallDriver);
}

std::optional<std::string> unavailable_reason() {
  if (loaded().module == nullptr) return loaded().failure;
  if (!loaded().module->cards(true).empty()) return std::nullopt;
  return str("SYCL finds no device; {}, and check ONEAPI_DEVICE_SELECTOR", kInstallDriver);
}

int visible_gpus() {
  return loaded().module == nullptr ? 0 : static_cast<int>(loaded().module->cards(false).size());
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (const auto reason = unavailable_reason())
    throw ConfigError(str("Cannot use --device xpu: {}.", *reason));
  const Module& module = *loaded().module;
  Card card = module.cards(true).at(options.device);
  if (!card.is_gpu) {
    log_warning("Using SYCL's CPU device, which is for tests and slower than --device cpu: {}.",
                why_no_gpu().value_or("there is no Intel GPU"));
  }
  const auto open = [&](bool matrix_engines) {
    Card use = card;
    use.matrix_engines = matrix_engines;
    return module.open(options.device, use);
  };
  card.matrix_engines =
      card.matrix_engines && !options.portable &&
      passes("matrix engines", card, [&] { return find_difference(*open(true), *open(false)); });
  card.graphs = card.graphs && passes("command graphs", card, [&] {
                  return find_replay_fault(*open(card.matrix_engines));
                });
  return open(card.matrix_engines);
}

}  // namespace plait::xpu
