#include "backends/conformance/harness/suite.h"
#include "backends/xpu/backend.h"

#ifndef PLAIT_WITHOUT_CPU
#include "backends/cpu/backend.h"
#endif
#ifdef PLAIT_WITH_CUDA
#include "backends/cuda/backend.h"
#endif

namespace plait::conformance {

std::vector<Target> targets() {
  std::vector<Target> list;
#ifndef PLAIT_WITHOUT_CPU
  for (const std::string& set : cpu::instruction_sets()) {
    // Three threads share no size evenly.
    list.push_back({.name = list.empty() ? "cpu" : "cpu_" + set, .make = [set] {
                      return cpu::make_backend({.threads = 3, .instruction_set = set});
                    }});
  }
#endif
#ifdef PLAIT_WITH_CUDA
  for (const bool portable : {false, true}) {
    list.push_back({.name = portable ? "cuda_portable" : "cuda",
                    .make = [portable] { return cuda::make_backend({.portable = portable}); },
                    .unavailable_reason = cuda::unavailable_reason,
                    .is_gpu = true,
                    .short_fp8_sums = !portable});
  }
#endif
  // Without matrix engines, the second would repeat the first.
  const bool intel_gpu = !xpu::why_no_gpu();
  for (const bool portable : {false, true}) {
    if (portable && !intel_gpu) continue;
    list.push_back({.name = portable ? "xpu_portable" : "xpu",
                    .make = [portable] { return xpu::make_backend({.portable = portable}); },
                    .unavailable_reason = xpu::unavailable_reason,
                    .is_gpu = intel_gpu,
                    // Four bits, context parallelism, and DeepSeek's ops.
                    .lacks = {"int4", "fp4", "dealt", "mx_", "_streams.", "pool_groups.",
                              "_entries.", "turn_queries.", "merge_choices.", "sparse_attention.",
                              "ngrams.", "narrow_step."}});
  }
  return list;
}

}  // namespace plait::conformance
