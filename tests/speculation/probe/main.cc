// Shows tests/e2e/test_parity_drafters.py what a drafter computes inside a real engine.
//
// Reads a JSON object: folder, speculative_config, device, prompts, max_tokens, temperature, seed,
// max_num_batched_tokens and perhaps kv_cache_dtype. Runs the prompts in turn, and prints for each
// its tokens, its sampler's key, and each round's anchor position, drafts and logits.
#include <future>
#include <iostream>
#include <iterator>

#include "base/json.h"
#include "cli/startup.h"
#include "engine/engine.h"
#include "trace/forwarding_backend.h"

namespace plait {
namespace {

// For one sequence at a time.
class Probe : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  Json rounds = Json::array();
  uint64_t key = 0;

  void begin_drafts(const BeginDraftsArgs& args) override {
    drafting_ = !scratch().measuring();
    inner_.begin_drafts(args);
  }

  void spread_logits(const SpreadLogitsArgs& args) override {
    note(args.x);
    drafting_ = false;
    inner_.spread_logits(args);
  }

  void sample(const SampleArgs& args) override {
    note(args.logits);
    inner_.sample(args);
  }

  void select_drafts(const SelectDraftsArgs& args) override {
    note(args.logits.row_range(1, args.logits.rows - 1));
    inner_.select_drafts(args);
  }

  void take_drafts(const TakeDraftsArgs& args) override {
    drafting_ = false;
    inner_.take_drafts(args);
    if (scratch().measuring()) return;
    const SeqInfo seq = read(args.batch.seqs, 1)[0];
    const std::vector<int32_t> history =
        read(&args.batch.slots.token(seq.slot, seq.start + 1), seq.drafts);
    key = read(args.batch.slots.settings + seq.slot, 1)[0].key;
    rounds.push_back({{"anchor", seq.start}, {"drafts", history}, {"logits", logits_}});
    logits_.clear();
  }

 private:
  template <typename T>
  std::vector<T> read(const T* from, size_t count) {
    std::vector<T> values(count);
    device().copy(values.data(), from, count * sizeof(T));
    device().synchronize();
    return values;
  }

  void note(const Tensor& logits) {
    for (int row = 0; drafting_ && row < logits.rows; ++row) {
      logits_.push_back(read(logits.row<float>(row), logits.cols));
    }
  }

  bool drafting_ = false;
  std::vector<std::vector<float>> logits_;
};

Json run(const Json& job) {
  Startup startup(
      {.model = job.at("folder"),
       .state = {.cache = job.value("kv_cache_dtype", "") == "bfloat16"
                              ? std::optional(DType::kBF16)
                              : std::nullopt},
       .speculation = {.config = job.at("speculative_config").dump()},
       .device = job.at("device") == "cuda" ? DeviceChoice::kCuda : DeviceChoice::kCpu});
  Probe probe(startup.backend());
  Engine engine(probe, startup.load(),
                {.max_num_seqs = 1,
                 .max_num_batched_tokens = job.at("max_num_batched_tokens").get<int>(),
                 .num_gpu_blocks_override = 512,
                 .enforce_eager = true,
                 .adaptive_drafts = false});
  Json answers = Json::array();
  for (const Json& prompt : job.at("prompts")) {
    std::vector<int32_t> tokens;
    std::promise<int> cached_tokens;
    engine.submit(
        {.prompt = prompt.get<std::vector<int32_t>>(),
         .sampling = {.temperature = job.at("temperature"), .seed = job.at("seed").get<uint64_t>()},
         .max_tokens = job.at("max_tokens").get<int>(),
         .on_output = [&](const Output& output) {
           if (output.token) tokens.push_back(*output.token);
           if (output.finish) cached_tokens.set_value(output.cached_tokens);
         }});
    const int cached = cached_tokens.get_future().get();
    if (const auto failure = engine.failure()) throw Error(*failure);
    answers.push_back({{"tokens", tokens},
                       {"cached_tokens", cached},
                       {"key", probe.key},
                       {"rounds", std::exchange(probe.rounds, Json::array())}});
  }
  return answers;
}

}  // namespace
}  // namespace plait

int main() {
  try {
    const std::string job(std::istreambuf_iterator<char>(std::cin), {});
    std::cout << plait::run(plait::parse_json(job)) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
