// Files that only their owner may read, because they hold what users have sent.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "base/descriptor.h"

namespace plait {

// All throw ConfigError with the path and the system's reason.
class PrivateFile {
 public:
  // Creates it, or empties it.
  explicit PrivateFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return size_; }
  // Unbuffered, so other processes can read it at once.
  void append(std::string_view bytes);

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  uint64_t size_ = 0;
};

// Does nothing if it exists.
void make_private_folder(const std::filesystem::path& path);

}  // namespace plait
