#include "support/paths.h"

#include <cstdlib>
#include <fstream>
#include <string>

#include "base/error.h"

namespace plait::test {

std::filesystem::path source_dir() { return PLAIT_SOURCE_DIR; }

std::filesystem::path shared_dir() { return source_dir().parent_path() / "shared"; }

TempDir::TempDir() {
  std::string name = std::filesystem::temp_directory_path() / "plait-test-XXXXXX";
  PLAIT_CHECK(mkdtemp(name.data()) != nullptr, name);
  path_ = name;
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TempDir::write(const std::filesystem::path& name,
                                     std::string_view contents) const {
  std::filesystem::path file = path_ / name;
  std::filesystem::create_directories(file.parent_path());
  std::ofstream stream(file, std::ios::binary);
  stream << contents << std::flush;
  PLAIT_CHECK(stream.good(), file.string());
  return file;
}

}  // namespace plait::test
