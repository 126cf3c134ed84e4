#include "backends/conformance/harness/compare.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/format.h"

namespace plait::conformance {
namespace {

std::string number(int index) { return std::to_string(index); }

// "3 of 8: 0..1, 5"
std::string list_ranges(const std::vector<bool>& marked, const RowNamer& name) {
  constexpr int kMaxRanges = 16;
  const auto size = static_cast<int>(marked.size());
  std::string text = str("{} of {}:", std::count(marked.begin(), marked.end(), true), size);
  int ranges = 0;
  for (int last = 0; last < size; ++last) {
    if (!marked[last]) continue;
    const int first = last;
    while (last + 1 < size && marked[last + 1]) ++last;
    if (++ranges > kMaxRanges) continue;
    text += (ranges > 1 ? ", " : " ") + name(first) + (last > first ? ".." + name(last) : "");
  }
  return ranges > kMaxRanges ? str("{} and {} more ranges", text, ranges - kMaxRanges) : text;
}

class Differences {
 public:
  Differences(const Grid& got, const Grid& want, const RowNamer& name_row)
      : got_(got),
        want_(want),
        name_row_(name_row ? name_row : number),
        rows_(want.rows()),
        cols_(want.cols()) {
    PLAIT_CHECK(got.dtype() == want.dtype() && got.rows() == want.rows() &&
                got.cols() == want.cols());
  }

  void add(int row, int col) {
    constexpr int kFirstElements = 8;
    constexpr int kFirstRows = 6;
    const bool new_row = !rows_[row] && ++row_count_ <= kFirstRows;
    if (++count_ <= kFirstElements || new_row) examples_ += describe(row, col);
    rows_[row] = cols_[col] = true;
    const double error = std::fabs(got_.at(row, col) - want_.at(row, col));
    if (std::isnan(error)) ++nans_;
    if (error > worst_error_) {
      worst_error_ = error;
      worst_ = {row, col};
    }
  }

  bool report(const std::string& heading) const {
    if (count_ == 0) return true;
    ADD_FAILURE() << str(
        "{}\n{} elements differ, {} of them NaN.\nRows, {}\nColumns, {}\n{}{}", heading, count_,
        nans_, list_ranges(rows_, name_row_), list_ranges(cols_, number), examples_,
        worst_error_ > 0 ? "Worst:\n" + describe(worst_.first, worst_.second) : "");
    return false;
  }

 private:
  std::string describe(int row, int col) const {
    return str("  row {}, column {}: got {:.9g}, want {:.9g}\n", name_row_(row), col,
               got_.at(row, col), want_.at(row, col));
  }

  const Grid& got_;
  const Grid& want_;
  RowNamer name_row_;
  std::vector<bool> rows_;
  std::vector<bool> cols_;
  int64_t count_ = 0;
  int64_t nans_ = 0;
  int row_count_ = 0;
  std::string examples_;
  double worst_error_ = 0;
  std::pair<int, int> worst_;
};

double root_mean_square(const Grid& grid, int first_row, int rows) {
  double sum = 0;
  for (int row = first_row; row < first_row + rows; ++row) {
    for (int col = 0; col < grid.cols(); ++col) sum += grid.at(row, col) * grid.at(row, col);
  }
  return std::sqrt(sum / rows / grid.cols());
}

}  // namespace

bool expect_close(const Grid& got, const Grid& want, const Tolerance& tolerance,
                  const std::string& what, const RowNamer& name_row) {
  Differences differences(got, want, name_row);
  const double spacing = want.dtype() == DType::kBF16 && tolerance.peak > 0 ? 0x1p-7 : 0;
  const double overall = tolerance.across_rows ? root_mean_square(want, 0, want.rows()) : 0;
  double error_sum = 0;
  double size_sum = 0;
  double largest = 0;
  for (int row = 0; row < want.rows(); ++row) {
    const double size = tolerance.across_rows ? overall : root_mean_square(want, row, 1);
    size_sum += size * want.cols();
    for (int col = 0; col < want.cols(); ++col) {
      const double wanted = want.at(row, col);
      const double magnitude = std::fabs(wanted);
      const double error = std::fabs(got.at(row, col) - wanted);
      const double allowed = tolerance.peak * std::max(size, magnitude) + spacing * magnitude;
      if (!(error <= allowed)) differences.add(row, col);
      error_sum += error;
      largest = std::max(largest, magnitude);
    }
  }
  const std::string heading =
      str("{}: mean relative error {:.3g}; allowed {:.3g}, and {:.3g} for one element.", what,
          error_sum / size_sum, tolerance.mean, tolerance.peak);
  if (!differences.report(heading)) return false;
  // However small the error, a few elements can fall on the other side of a rounding boundary.
  if (error_sum <= tolerance.mean * size_sum + 4 * spacing * largest) return true;
  return expect_same_bits(got, want, heading + " Each is close, but too many are off.", name_row);
}

bool expect_same_bits(const Grid& got, const Grid& want, const std::string& what,
                      const RowNamer& name_row) {
  Differences differences(got, want, name_row);
  const size_t size = size_of(want.dtype());
  for (int row = 0; row < want.rows(); ++row) {
    if (std::memcmp(got.row(row), want.row(row), want.row_bytes()) == 0) continue;
    for (int col = 0; col < want.cols(); ++col) {
      if (std::memcmp(got.row(row) + col * size, want.row(row) + col * size, size) != 0) {
        differences.add(row, col);
      }
    }
  }
  return differences.report(what);
}

bool expect_rounded(const Grid& got, const Grid& unrounded, Rounding rounding,
                    const std::string& what, const RowNamer& name_row) {
  const Grid want = rounded(unrounded, rounding);
  // A zero's sign is free.
  return got == want ||
         expect_close(got, want, {}, what + " against round_groups of the unrounded one", name_row);
}

}  // namespace plait::conformance
