// The kernels that use Xe2's matrix engines. No CPU can run them, so self_check.h holds them to the
// vector units' results on each card before they are trusted.
#include <sycl/ext/intel/experimental/grf_size_properties.hpp>

#include "backends/xpu/sycl/attention/attend.h"
#include "backends/xpu/sycl/products/multiply.h"

namespace plait::xpu {

template <typename T>
using Eight [[clang::ext_vector_type(8)]] = T;

}  // namespace plait::xpu

// The driver's compiler has these, from cl_intel_subgroup_matrix_multiply_accumulate. Unlike
// joint_matrix, they say which lane holds what, so weights can be expanded in registers.
#pragma clang diagnostic ignored "-Wpsabi"  // The host never calls what takes these vectors.
#ifdef __SYCL_DEVICE_ONLY__
#define PLAIT_DPAS(name, Left, Sum) \
  __attribute__((sycl_device)) Sum name(Left, plait::xpu::Eight<int32_t>, Sum);
#else
#define PLAIT_DPAS(name, Left, Sum) \
  inline Sum name(Left, plait::xpu::Eight<int32_t>, Sum) { std::abort(); }
#endif
PLAIT_DPAS(intel_sub_group_bf16_bf16_matrix_mad_k16, int16_t, float)
PLAIT_DPAS(intel_sub_group_bf16_bf16_matrix_mad_k16, plait::xpu::Eight<int16_t>,
           plait::xpu::Eight<float>)
PLAIT_DPAS(intel_sub_group_i8_i8_matrix_mad_k32, int16_t, int32_t)
PLAIT_DPAS(intel_sub_group_i8_i8_matrix_mad_k32, plait::xpu::Eight<int16_t>,
           plait::xpu::Eight<int32_t>)

namespace plait::xpu {

struct MatrixEngines {
  static constexpr int kMostRows = 32;

  // An instruction takes one row, or eight.
  template <typename T, size_t kRows, size_t kPanels>
  static void multiply(Thread /*thread*/, const Left<kRows>& left,
                       const std::array<Right, kPanels>& right, Sums<T, kRows, kPanels>& sums) {
#pragma unroll
    for (size_t panel = 0; panel < kPanels; ++panel) {
      const Eight<int32_t> words = eight_of<int32_t>(right[panel], 0);
      if constexpr (kRows == 1) {
        sums[panel][0] = dpas<T>(static_cast<int16_t>(left[0]), words, sums[panel][0]);
      } else {
#pragma unroll
        for (size_t first = 0; first < kRows; first += 8) {
          const Eight<T> more =
              dpas<T>(eight_of<int16_t>(left, first), words, eight_of<T>(sums[panel], first));
#pragma unroll
          for (int i = 0; i < 8; ++i) sums[panel][first + i] = more[i];
        }
      }
    }
  }

 private:
  template <typename T, typename Array>
  static Eight<T> eight_of(const Array& values, size_t first) {
    Eight<T> eight;
#pragma unroll
    for (int i = 0; i < 8; ++i) eight[i] = static_cast<T>(values[first + i]);
    return eight;
  }

  template <typename T, typename Rows, typename Sum>
  static Sum dpas(Rows left, Eight<int32_t> right, Sum sum) {
    if constexpr (std::is_same_v<T, float>) {
      return intel_sub_group_bf16_bf16_matrix_mad_k16(left, right, sum);
    } else {
      return intel_sub_group_i8_i8_matrix_mad_k32(left, right, sum);
    }
  }
};

// With the usual 128, attention and the products of wide tiles would spill.
constexpr auto kManyRegisters = sycl::ext::intel::experimental::grf_size<256>;

void multiply_on_matrix_engines(Queue& queue, const Product& product) {
  launch_product<MatrixEngines>(queue, product, kManyRegisters);
}

void attend_on_matrix_engines(Queue& queue, const Attending& work) {
  launch_attending<MatrixEngines>(queue, work, kManyRegisters);
}

}  // namespace plait::xpu
