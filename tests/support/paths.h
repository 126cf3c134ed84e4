// Folders that tests read and write.
#pragma once

#include <filesystem>
#include <string_view>

namespace plait::test {

// The top of the checkout.
std::filesystem::path source_dir();

// Optional fixtures kept beside the checkout. A test skips when the file that it needs is absent.
std::filesystem::path shared_dir();

// A new empty folder, removed with its contents on destruction.
class TempDir {
 public:
  TempDir();
  ~TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  const std::filesystem::path& path() const { return path_; }

  // Writes a file below the folder, making its parents, and returns its path.
  std::filesystem::path write(const std::filesystem::path& name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

}  // namespace plait::test
