// Where two traces first part.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace plait::trace {

struct Difference {
  std::string request;  // For people, like the others.
  std::string place;    // "position 7, layer 2, op attention"
  std::string details;  // Lines with both digests.
};

struct Comparison {
  int requests = 0;     // That both have.
  int64_t values = 0;   // Pairs of digests.
  double greatest = 0;  // The deviation of those that passed, with a tolerance.
  int64_t excused = 0;  // Values beyond the tolerance that a near tie accounts for.
  // The first of each request that has any, in the order in which the second trace came to them.
  std::vector<Difference> differences;
  std::vector<std::string> notes;  // What could not be compared.
};

// Without a tolerance it compares bits. With one, the figures of two rows may lie
// that far apart, relative to their size. Throws ConfigError if the traces cannot be compared.
Comparison compare_traces(const std::filesystem::path& a, const std::filesystem::path& b,
                          std::optional<double> tolerance = {});

std::string describe(const Comparison& comparison);

}  // namespace plait::trace
