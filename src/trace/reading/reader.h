// Reading a trace, which may still be growing or have been cut.
#pragma once

#include <filesystem>
#include <fstream>
#include <functional>
#include <unordered_map>

#include "base/json.h"
#include "trace/place.h"

namespace plait::trace {

// All throw ConfigError with the file's name, and the line if one is at fault.
class TraceReader {
 public:
  // Reads the header, and refuses another format or version.
  explicit TraceReader(std::filesystem::path path);

  std::string name() const { return path_.string(); }
  const Json& header() const { return header_; }

  // Calls visit(type, record) for each further line. That may throw Error or a Json exception.
  void read(const std::function<void(const std::string& type, const Json& record)>& visit);

  // Of the op's record that is being visited: how many of its first rows count towards an answer.
  // The others are a drafter's, or rejected drafts.
  int rows_that_count(const Json& record) const;

 private:
  bool next(Json& record);
  void note_step(const Json& record);

  std::filesystem::path path_;
  std::ifstream file_;
  int64_t line_ = 0;
  Json header_;
  std::unordered_map<uint64_t, int> ends_;  // By request, after its last accepted row.
};

int layer_of(const Json& op_record);
// Throws Error.
uint64_t parse_hex(std::string_view digits);

}  // namespace plait::trace
