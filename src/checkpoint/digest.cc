#include "checkpoint/digest.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "base/file.h"
#include "base/hash.h"
#include "checkpoint/mapped_file.h"

namespace plait {

uint64_t digest_checkpoint(const std::filesystem::path& folder, bool weights) {
  constexpr size_t kSamples = 256;
  constexpr size_t kSampleBytes = 4096;
  uint64_t digest = 0;
  const auto add = [&](std::string_view bytes) {
    for (const char byte : bytes) digest = keyed_bits(digest, static_cast<unsigned char>(byte));
  };
  add(read_file(folder / "config.json"));
  std::set<std::filesystem::path> paths;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (weights && entry.path().extension() == ".safetensors") paths.insert(entry.path());
  }
  for (const std::filesystem::path& path : paths) {
    const MappedFile file(path);
    file.expect_scattered_reads();
    const std::string_view bytes = file.bytes();
    add(path.filename().string() + std::to_string(bytes.size()));
    const size_t step = std::max(kSampleBytes, bytes.size() / kSamples);
    for (size_t at = 0; at < bytes.size(); at += step) add(bytes.substr(at, kSampleBytes));
  }
  return digest;
}

}  // namespace plait
