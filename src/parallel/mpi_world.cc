#include "parallel/mpi_world.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/error.h"
#include "base/format.h"

namespace plait {

std::unique_ptr<MpiWorld> open_mpi_world() {
  const std::filesystem::path path =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("libplait_mpi.so");
  // MPI's own plugins look for its symbols among the global ones.
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = module == nullptr ? nullptr : dlsym(module, "plait_make_mpi_world");
  if (entry == nullptr) {
    throw ConfigError(
        str("A launcher has started this process, and Plait's MPI module cannot be loaded: {}. "
            "Build it with ./run --mpi build, or start Plait without the launcher.",
            dlerror()));
  }
  return std::unique_ptr<MpiWorld>(reinterpret_cast<decltype(&plait_make_mpi_world)>(entry)());
}

}  // namespace plait
