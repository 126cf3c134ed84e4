#include "trace/values/dump.h"

#include "base/format.h"
#include "base/log.h"
#include "base/portable.h"
#include "base/private_file.h"

namespace plait::trace {

std::string Dump::add(const std::string& stem, const Tensor& rows) {
  std::string name = str("{}.{}", stem, uses_[stem]++);
  const size_t start = data_.size();
  for (int row = 0; row < rows.rows; ++row)
    data_.append(rows.row<char>(row), rows.cols * size_of(rows.dtype));
  header_ +=
      str(R"({}"{}":{{"dtype":"{}","shape":[{},{}],"data_offsets":[{},{}]}})", empty() ? '{' : ',',
          name, name_of(rows.dtype), rows.rows, rows.cols, start, data_.size());
  return name;
}

uint64_t Dump::save(const std::filesystem::path& path) const {
  std::string header = header_ + '}';
  const uint64_t length = round_up(header.size(), sizeof(uint64_t));
  header.resize(length, ' ');
  header.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
  try {
    make_private_folder(path.parent_path());
    PrivateFile file(path);
    file.append(header);
    file.append(data_);
    return file.size();
  } catch (const ConfigError& error) {
    log_error("{}", error.what());
    return 0;
  }
}

}  // namespace plait::trace
