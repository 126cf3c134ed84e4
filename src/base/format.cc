#include "base/format.h"

#include <array>

namespace plait {

std::string format_packed(std::string_view format, std::format_args args) {
  return std::vformat(format, args);
}

std::string format_bytes(uint64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  const int decimals = unit == 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return str("{:.{}f} {}", value, decimals, kUnits.at(unit));
}

}  // namespace plait
