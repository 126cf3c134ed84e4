// Small models with dummy weights on each kind of device, and a client that records what it gets.
#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/test_device.h"
#include "models/drafters/options.h"

namespace plait::test {

enum class Target : uint8_t {
  kCpu,
  kCpuAsGpu,  // Takes the GPU's path through the engine: padded graphs, and two steps in flight.
  kCuda,
  kCudaPortable,
  kXpu,
};

enum class TinyModel : uint8_t { kHybridMoeFp8, kDenseBf16, kDeepSeek };

inline constexpr int kVocabulary = 1003;
inline constexpr int kMaxPositions = 2048;

// In the names of tests.
std::string name_of(Target target);
std::string name_of(TinyModel tiny);
std::optional<std::string> why_unavailable(Target target, TinyModel tiny);

std::string_view config_of(TinyModel tiny);

struct TinyDrafter {
  DraftMethod method = DraftMethod::kNone;
  int drafts = 0;
  std::string_view config;  // If it has files of its own.
};

struct Rig {
  Rig(Target target, TinyModel tiny, int threads = 1, const TinyDrafter& drafter = {});

  std::unique_ptr<Backend> inner;
  TestBackend backend;
  std::unique_ptr<Model> model;
};

struct Transcript {
  std::vector<int32_t> tokens;
  std::vector<TokenScore> scores;
  std::vector<TokenScore> prompt_scores;
  FinishReason finish = FinishReason::kError;
  std::string error;
};

// Where two transcripts first differ in any bit, or empty.
std::string first_difference(const Transcript& a, const Transcript& b);

Request random_request(int prompt_tokens, int max_tokens, const SamplingParams& sampling = {});

// Wraps the request's callback, if it has one, in one that records.
std::future<Transcript> record(Request& request);
// Submits them together, and waits for all.
std::vector<Transcript> run_together(Engine& engine, std::vector<Request> requests);
Transcript run_alone(Engine& engine, const Request& request);

}  // namespace plait::test
