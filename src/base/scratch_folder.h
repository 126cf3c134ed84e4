// A private folder among the system's temporary files.
#pragma once

#include <filesystem>

namespace plait {

class ScratchFolder {
 public:
  // Throws ConfigError.
  ScratchFolder();
  // Removes it with all that it holds, unless it is kept.
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  void keep() { kept_ = true; }

 private:
  std::filesystem::path path_;
  bool kept_ = false;
};

}  // namespace plait
