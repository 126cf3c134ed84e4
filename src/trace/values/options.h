// What is asked of a trace. Every rank has the same.
#pragma once

#include <cstdint>
#include <filesystem>

#include "trace/values/filter.h"

namespace plait::trace {

inline constexpr const char* kFormat = "plait-trace";
inline constexpr int kFormatVersion = 1;
// Stands for a file that rank 0 has yet to choose. No other rank opens it.
inline constexpr const char* kFileToCome = "/dev/null";

struct TraceOptions {
  std::filesystem::path file;  // Empty: no records.
  TraceFilter filter;
  uint64_t most_bytes = uint64_t{1} << 30;  // With the dumps.
  bool check_finite = false;

  bool writes() const { return !file.empty(); }
  bool wanted() const { return writes() || check_finite; }
  std::filesystem::path dump_folder() const { return file.string() + ".tensors"; }
};

}  // namespace plait::trace
