// Comparing results. A failure says how many elements differ, where, and by how much.
#pragma once

#include <functional>
#include <string>

#include "backends/conformance/harness/grid.h"

namespace plait::conformance {

// Bounds on a result's error before its last rounding, relative to the size of the expected values.
// The default asks for equal values.
struct Tolerance {
  // On the mean error. Rounding both sides leaves that as it was, on average, so this bound can be
  // far below BF16's spacing, and it catches a rounding too many.
  double mean = 0;
  // On each element. A BF16 result may be one step of its spacing further off.
  double peak = 0;
  // The size is the root mean square of all rows, instead of the element's own row.
  bool across_rows = false;

  Tolerance operator+(const Tolerance& other) const {
    return {mean + other.mean, peak + other.peak, across_rows || other.across_rows};
  }
  Tolerance operator*(double factor) const { return {mean * factor, peak * factor, across_rows}; }
};

// Names a row in a report. The default gives its number.
using RowNamer = std::function<std::string(int)>;

// Each adds a test failure, headed by `what`, when it returns false.
bool expect_close(const Grid& got, const Grid& want, const Tolerance& tolerance,
                  const std::string& what, const RowNamer& name_row = {});
bool expect_same_bits(const Grid& got, const Grid& want, const std::string& what,
                      const RowNamer& name_row = {});
// Both come from one back end, so no rounding may fall the other way.
bool expect_rounded(const Grid& got, const Grid& unrounded, Rounding rounding,
                    const std::string& what, const RowNamer& name_row = {});

}  // namespace plait::conformance
