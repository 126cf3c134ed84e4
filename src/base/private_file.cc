#include "base/private_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

[[noreturn]] void fail(const std::filesystem::path& path) {
  throw ConfigError(
      str("Cannot write {}: {}. Choose another place.", path.string(), std::strerror(errno)));
}

}  // namespace

PrivateFile::PrivateFile(std::filesystem::path path)
    : path_(std::move(path)),
      descriptor_(
          open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRUSR | S_IWUSR)) {
  struct stat status{};
  if (descriptor_.get() < 0 || fstat(descriptor_.get(), &status) != 0) fail(path_);
  // A file that was there has kept its mode.
  if (S_ISREG(status.st_mode) && fchmod(descriptor_.get(), S_IRUSR | S_IWUSR) != 0) fail(path_);
}

void PrivateFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_.get(), bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail(path_);
    bytes.remove_prefix(written);
    size_ += written;
  }
}

void make_private_folder(const std::filesystem::path& path) {
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) fail(path);
}

}  // namespace plait
