#include "checkpoint/safetensors.h"

#include <simdjson.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/format.h"
#include "base/path.h"
#include "base/stand_ins.h"

namespace plait {
namespace {

namespace fs = std::filesystem;

// The format's own limit.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
// The bytes bound neither an empty tensor's shape nor one of an unknown type, and layouts compute
// with both.
constexpr size_t kMaxAxes = 16;
constexpr int64_t kMaxAxis = INT32_MAX;

[[noreturn]] void refuse(const std::string& path, std::string_view cause) {
  throw ConfigError(str("{} {}. Delete it and download it again.", path, cause));
}

[[noreturn]] void refuse(const MappedFile& file, std::string_view cause) {
  refuse(file.path(), cause);
}

std::optional<DType> parse_dtype(std::string_view name) {
  for (const DType type : {DType::kBF16, DType::kF16, DType::kF32, DType::kF8E4M3, DType::kI32,
                           DType::kI8, DType::kU8, DType::kE8M0, DType::kF8E5M2}) {
    if (name_of(type) == name) return type;
  }
  return std::nullopt;
}

// A file is the header's length in eight bytes, the header, then the tensors' data.
struct Sections {
  std::string_view header;
  std::string_view data;
};

Sections split_sections(const MappedFile& file) {
  const std::string_view bytes = file.bytes();
  refuse_stand_in(file.path(), bytes);
  uint64_t length = 0;
  if (bytes.size() < sizeof length)
    refuse(file, str("is cut short: it has {} bytes", bytes.size()));
  std::memcpy(&length, bytes.data(), sizeof length);
  if (length > kMaxHeaderBytes) {
    refuse(file,
           str("is not a safetensors file: its header would have {} bytes, and the limit is {}",
               length, kMaxHeaderBytes));
  }
  if (length > bytes.size() - sizeof length) refuse(file, "is cut short inside its header");
  return {bytes.substr(sizeof length, length), bytes.substr(sizeof length + length)};
}

struct Entry {
  StoredTensor tensor;
  uint64_t begin = 0;
  uint64_t end = 0;
};

Entry parse_entry(const MappedFile& file, std::string_view name, simdjson::dom::element value) {
  Entry entry{.tensor = {.name = std::string(name), .file = &file}};
  StoredTensor& tensor = entry.tensor;
  std::string_view dtype_name;
  simdjson::dom::array dims;
  simdjson::dom::array offsets;
  if (value["dtype"].get(dtype_name) || value["shape"].get(dims) ||
      value["data_offsets"].get(offsets) || offsets.size() != 2 || offsets.at(0).get(entry.begin) ||
      offsets.at(1).get(entry.end) || entry.end < entry.begin) {
    refuse(file, str("is damaged: the entry of tensor {} is malformed", name));
  }
  tensor.dtype_name = dtype_name;
  tensor.dtype = parse_dtype(dtype_name);
  uint64_t bytes = tensor.dtype ? size_of(*tensor.dtype) : 1;
  for (const simdjson::dom::element element : dims) {
    int64_t dim = 0;
    if (element.get(dim) || dim < 0 || dim > kMaxAxis || tensor.dims.size() == kMaxAxes ||
        __builtin_mul_overflow(bytes, dim, &bytes)) {
      refuse(file, str("is damaged: tensor {} has an impossible shape", name));
    }
    tensor.dims.push_back(dim);
  }
  if (tensor.dtype && bytes != entry.end - entry.begin) {
    refuse(file, str("is damaged: tensor {} is {} {}, which takes {} bytes, but it is given {}",
                     name, dtype_name, format_dims(tensor.dims), bytes, entry.end - entry.begin));
  }
  return entry;
}

// In the order of their data, which they must cover exactly.
std::vector<Entry> parse_entries(const MappedFile& file) {
  const auto [header, data] = split_sections(file);
  simdjson::dom::parser parser;
  simdjson::dom::object root;
  if (parser.parse(header.data(), header.size()).get(root)) {
    refuse(file, "is damaged: its header is not a JSON object");
  }
  std::vector<Entry> entries;
  for (const auto [name, value] : root) {
    if (name != "__metadata__") entries.push_back(parse_entry(file, name, value));
  }
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.begin, e.end); });
  uint64_t covered = 0;
  for (Entry& entry : entries) {
    if (entry.begin != covered) {
      refuse(file, str("is damaged: tensor {} does not start where the one before it ends",
                       entry.tensor.name));
    }
    if (entry.end > data.size()) {
      refuse(file, str("is cut short: its last {} bytes are missing, from tensor {} on",
                       entries.back().end - data.size(), entry.tensor.name));
    }
    entry.tensor.bytes = data.substr(entry.begin, entry.end - entry.begin);
    covered = entry.end;
  }
  if (covered < data.size()) {
    refuse(file, str("is damaged: {} bytes follow its last tensor", data.size() - covered));
  }
  return entries;
}

std::set<std::string> files_ending_in(const std::string& folder, std::string_view extension) {
  std::set<std::string> paths;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(folder, unreadable)) {
    if (entry.path().filename().string().starts_with("._")) continue;  // macOS's, beside a copy.
    if (entry.path().extension() == extension) paths.insert(entry.path());
  }
  return paths;
}

[[noreturn]] void refuse_empty_folder(const std::string& folder) {
  if (!files_ending_in(folder, ".gguf").empty()) {
    throw ConfigError(str("{} has its weights in GGUF. {}", folder, kGgufCure));
  }
  for (const std::string_view extension : {".bin", ".pth"}) {
    if (files_ending_in(folder, extension).empty()) continue;
    throw ConfigError(
        str("{} has its weights in {} files, and Plait reads only safetensors. Use the model's "
            "safetensors release, or save it again with transformers.",
            folder, extension));
  }
  throw ConfigError(
      str("{} has no safetensors files. Download the weights, or pass --load-format dummy for "
          "random ones.",
          folder));
}

}  // namespace

std::string format_dims(const Dims& dims) {
  std::string text;
  for (const int64_t dim : dims) text += str("{}{}", text.empty() ? "" : ", ", dim);
  return str("[{}]", text);
}

Safetensors::Safetensors(const std::string& folder) : folder_(folder) {
  const std::set<std::string> paths = files_ending_in(folder, ".safetensors");
  const std::string single = fs::path(folder) / "model.safetensors";
  const std::string index = single + ".index.json";
  if (paths.contains(single)) {
    add_file(single);
  } else if (paths.empty()) {
    refuse_empty_folder(folder);
  } else if (std::error_code unreadable; fs::exists(index, unreadable)) {
    add_shards(index);
  } else {
    for (const std::string& path : paths) add_file(path);
  }
}

const StoredTensor* Safetensors::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

void Safetensors::release_pages() const {
  for (const MappedFile& file : files_) file.release_pages();
}

void Safetensors::add_shards(const std::string& index_path) {
  const std::string index = read_file(index_path);
  simdjson::dom::parser parser;
  simdjson::dom::object weight_map;
  if (parser.parse(index)["weight_map"].get(weight_map)) {
    refuse(index_path, "is not JSON with a weight_map");
  }
  std::set<std::string_view> spellings;
  std::set<fs::path> mapped;
  for (const auto [name, value] : weight_map) {
    std::string_view shard;
    if (value.get(shard) || !stays_inside(shard)) {
      refuse(index_path, str("does not give a file of its folder for tensor {}", name));
    }
    if (spellings.insert(shard).second &&
        mapped.insert(fs::path(shard).lexically_normal()).second) {
      add_file(fs::path(folder_) / shard);
    }
    if (find(name) == nullptr) {
      throw ConfigError(
          str("{} puts tensor {} in {}, which lacks it. The files may be of different revisions: "
              "download the model again.",
              index_path, name, shard));
    }
  }
}

void Safetensors::add_file(std::string path) {
  const MappedFile& file = files_.emplace_back(std::move(path));
  for (Entry& entry : parse_entries(file)) {
    const StoredTensor& tensor = tensors_.emplace_back(std::move(entry.tensor));
    const auto [known, added] = by_name_.emplace(tensor.name, &tensor);
    if (!added) {
      throw ConfigError(str("Tensor {} is in both {} and {}. Remove the file that does not belong.",
                            tensor.name, known->second->file->path(), file.path()));
    }
  }
}

}  // namespace plait
