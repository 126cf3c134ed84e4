// A whole file, mapped read-only.
#pragma once

#include <string>
#include <string_view>

namespace plait {

class MappedFile {
 public:
  // Throws ConfigError with the path and the system's reason.
  explicit MappedFile(std::string path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  const std::string& path() const { return path_; }
  std::string_view bytes() const { return {static_cast<const char*>(data_), size_}; }
  // What has been read stops counting as resident in this process. It can still be read again.
  void release_pages() const;
  // A read then brings in its own page, and not those after it.
  void expect_scattered_reads() const;

 private:
  std::string path_;
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace plait
