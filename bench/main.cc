// op_bench: times each op alone, at the shapes of real models.
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/backend.h"
#include "harness.h"

namespace {

constexpr const char* kUsage =
    "Usage: op_bench [--portable] [TEXT...]\n"
    "Times, on the GPU, the cases whose names contain any TEXT, or all of them.\n"
    "  --portable  use the kernels for compute capability 8.0 and up\n";

}  // namespace

int main(int argc, char** argv) {
  using namespace plait;
  cuda::Options options;
  std::vector<std::string> filters;
  for (const std::string_view argument : std::vector<std::string_view>(argv + 1, argv + argc)) {
    if (argument == "--portable") {
      options.portable = true;
    } else if (argument.starts_with('-')) {
      std::fputs(kUsage, stderr);
      return argument == "--help" ? 0 : 2;
    } else {
      filters.emplace_back(argument);
    }
  }

  try {
    const std::unique_ptr<Backend> backend = cuda::make_backend(options);
    std::printf("%s%s\n", backend->device().name().c_str(), options.portable ? ", portable" : "");
    bench::Suite suite(*backend, filters);
    for (const auto add_cases : bench::Family::all()) add_cases(suite);
    if (suite.cases_run() > 0) return 0;
    std::fputs("No case has such a name. Run op_bench without TEXT to see them all.\n", stderr);
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  return 1;
}
