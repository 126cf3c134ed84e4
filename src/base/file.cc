#include "base/file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "base/error.h"
#include "base/format.h"

namespace plait {

std::string read_file(const std::filesystem::path& path) {
  const auto fail = [&] {
    return ConfigError(
        str("Cannot read {}: {}.", path.string(), std::generic_category().message(errno)));
  };
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) throw fail();
  std::string text;
  std::array<char, 65536> chunk{};
  while (const size_t got = std::fread(chunk.data(), 1, chunk.size(), file.get())) {
    text.append(chunk.data(), got);
  }
  if (std::ferror(file.get()) != 0) throw fail();
  return text;
}

}  // namespace plait
