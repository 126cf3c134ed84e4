#include "harness.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>
#include <utility>

#include "base/hash.h"
#include "ops/dummy.h"

namespace plait::bench {
namespace {

constexpr double kColdBytes = 256e6;  // Five times the L2 of an H100.
constexpr int kMaxCopies = 256;
constexpr int kMinLaunches = 16;
constexpr int kRepeats = 7;
constexpr size_t kPatternBytes = size_t{1} << 20;

}  // namespace

Case::Case(Backend& backend, std::string name) : backend_(backend), name_(std::move(name)) {}

void* Case::upload_bytes(const void* from, size_t bytes) {
  return buffers_.emplace_back(backend_.device().upload(from, bytes)).get();
}

void* Case::random_bytes(size_t bytes) {
  // The length is not a multiple of any row's, so rows do not repeat.
  std::vector<uint16_t> pattern(ceil_div(std::min(bytes, kPatternBytes - 48), sizeof(uint16_t)));
  ++seed_;
  for (size_t i = 0; i < pattern.size(); ++i) pattern[i] = float_to_bf16(dummy_unit(seed_, i));

  Device& device = backend_.device();
  auto* data = static_cast<std::byte*>(buffers_.emplace_back(device.allocate(bytes)).get());
  size_t filled = std::min(bytes, pattern.size() * sizeof(uint16_t));
  device.copy(data, pattern.data(), filled);
  for (; filled < bytes; filled *= 2) {
    device.copy(data + filled, data, std::min(filled, bytes - filled));
  }
  return data;
}

Tensor Case::random(int rows, int cols, DType dtype) {
  return Tensor::dense(random_bytes(size_of(dtype) * rows * cols), dtype, rows, cols);
}

Matrix Case::random_matrix(const MatrixShape& shape) {
  const float limit = std::sqrt(3.0F / static_cast<float>(shape.cols));
  return backend_.load_matrix({.shape = shape, .dummy = DummyWeights{++seed_, limit}});
}

int Case::cold_copies(double bytes) {
  return static_cast<int>(std::min<double>(std::ceil(kColdBytes / bytes), kMaxCopies));
}

void Case::time(const Cost& cost, int copies, const std::function<void(int)>& launch) {
  Device& device = backend_.device();
  Scratch& scratch = backend_.scratch();
  scratch.start_measuring();
  launch(0);
  scratch.reserve(device, std::max<size_t>(scratch.peak_bytes(), 1));
  launch(0);  // Loads the kernels, outside the capture.

  const int launches = round_up(kMinLaunches, copies);
  const auto chain = [&] {
    for (int i = 0; i < launches; ++i) launch(i % copies);
  };
  const std::unique_ptr<Graph> graph = device.capture(chain);
  const auto run = [&] { graph ? graph->replay() : chain(); };

  // All repeats are queued at once, after a warm-up, so that the device never waits for the host.
  std::vector<std::unique_ptr<Event>> marks;
  for (int i = 0; i <= kRepeats; ++i) marks.push_back(device.make_event());
  for (const auto& mark : marks) {
    run();
    mark->record();
  }
  device.synchronize();
  std::vector<double> times(kRepeats);
  for (int i = 0; i < kRepeats; ++i) times[i] = marks[i + 1]->seconds_since(*marks[i]);
  std::ranges::sort(times);
  const double seconds = times[kRepeats / 2] / launches;
  std::printf("%-56s %10.2f us %8.0f GB/s %8.1f TFLOP/s\n", name_.c_str(), seconds * 1e6,
              cost.bytes / seconds * 1e-9, cost.flops / seconds * 1e-12);
  std::fflush(stdout);
}

Suite::Suite(Backend& backend, std::vector<std::string> filters)
    : backend_(backend), filters_(std::move(filters)) {}

void Suite::add(const std::string& name, const std::function<void(Case&)>& body) {
  const auto matches = [&](const std::string& filter) {
    return name.find(filter) != std::string::npos;
  };
  if (!filters_.empty() && std::ranges::none_of(filters_, matches)) return;
  Case one(backend_, name);
  body(one);
  backend_.device().synchronize();
  ++cases_run_;
}

std::vector<Family::AddCases>& Family::all() {
  static std::vector<AddCases> families;
  return families;
}

}  // namespace plait::bench
