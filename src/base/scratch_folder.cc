#include "base/scratch_folder.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "base/format.h"

namespace plait {

ScratchFolder::ScratchFolder() {
  std::error_code error;
  std::string name = std::filesystem::temp_directory_path(error) / "plait-XXXXXX";
  if (error || mkdtemp(name.data()) == nullptr) {
    throw ConfigError(str("Cannot make a temporary folder: {}. Set TMPDIR to a place for one.",
                          error ? error.message() : std::strerror(errno)));
  }
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  if (!kept_) std::filesystem::remove_all(path_, ignored);
}

}  // namespace plait
