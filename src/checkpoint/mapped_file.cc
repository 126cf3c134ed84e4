#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/format.h"

namespace plait {

MappedFile::MappedFile(std::string path) : path_(std::move(path)) {
  const int file = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  struct stat status{};
  int error = 0;
  if (file < 0 || ::fstat(file, &status) != 0) {
    error = errno;
  } else if (S_ISDIR(status.st_mode)) {
    error = EISDIR;
  } else if (status.st_size > 0) {
    size_ = status.st_size;
    data_ = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, file, 0);
    if (data_ == MAP_FAILED) error = errno;
  }
  if (file >= 0) ::close(file);
  if (error != 0) {
    throw ConfigError(str(
        "Cannot read {}: {}. {}", path_, std::generic_category().message(error),
        error == EACCES ? "Give this user permission to read it." : "Download the model again."));
  }
}

void MappedFile::release_pages() const {
  if (size_ > 0) ::madvise(data_, size_, MADV_DONTNEED);
}

void MappedFile::expect_scattered_reads() const {
  if (size_ > 0) ::madvise(data_, size_, MADV_RANDOM);
}

MappedFile::~MappedFile() {
  if (size_ > 0) ::munmap(data_, size_);
}

}  // namespace plait
