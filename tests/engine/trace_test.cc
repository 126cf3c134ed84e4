// Traces and timelines of whole engines, with graphs that really are recorded.
#include <gtest/gtest.h>

#include <map>
#include <set>

#include "base/file.h"
#include "base/json.h"
#include "engine/recording_backend.h"
#include "engine/replay.h"
#include "engine/rig.h"
#include "support/paths.h"
#include "trace/reading/diff.h"
#include "trace/reading/reader.h"
#include "trace/replay/forcer.h"
#include "trace/time/timer.h"
#include "trace/values/tracer.h"

namespace plait::test {
namespace {

namespace fs = std::filesystem;

constexpr EngineOptions kPlain{.max_model_len = 512,
                               .max_num_seqs = 4,
                               .enforce_eager = true,
                               .enable_prefix_caching = false,
                               .speculates = false};
constexpr EngineOptions kEverything{.max_model_len = 512,
                                    .max_num_seqs = 4,
                                    .max_num_batched_tokens = 128,
                                    .adaptive_drafts = false};

std::vector<Request> cast() {
  std::vector<Request> requests{
      random_request(300, 8, {.temperature = 0, .logprobs = 1, .prompt_logprobs = 0}),
      random_request(50, 30, {.top_k = 20, .seed = 2}),
      random_request(5, 20, {.repetition_penalty = 1.5F, .seed = 3}),
      random_request(300, 6, {.seed = 0}),  // The first's prompt again.
  };
  requests[2].constraints.allowed_tokens = {7, 8};  // So that lookups find drafts.
  for (size_t i = 0; i < requests.size(); ++i) requests[i].label = str("{}", i);
  return requests;
}

// In a graph, the output projection of one layer reads a buffer that no step writes.
class StaleGraphInput final : public ForwardingBackend {
 public:
  StaleGraphInput(Backend& inner, int layer)
      : ForwardingBackend(inner),
        device_(inner.device()),
        layer_(layer),
        stale_(device_.allocate(kBytes)) {
    device_.fill(stale_.get(), 0, kBytes);
  }

  Device& device() override { return device_; }
  void begin_layer(int index) override { planted_ = index == layer_; }
  void linear(const LinearArgs& args) override {
    LinearArgs changed = args;
    if (device_.capturing && std::exchange(planted_, false)) changed.x.data = stale_.get();
    inner_.linear(changed);
  }

 private:
  static constexpr size_t kBytes = 1 << 20;

  struct CaptureWatch final : ForwardingDevice {
    using ForwardingDevice::ForwardingDevice;

    std::unique_ptr<Graph> capture(const std::function<void()>& work) override {
      capturing = true;
      auto graph = inner_.capture(work);
      capturing = false;
      return graph;
    }

    bool capturing = false;
  };

  CaptureWatch device_;
  int layer_;
  Buffer stale_;
  bool planted_ = false;
};

// A sequence that resumes from the cache gets no snapshot, and finds what its blocks held before.
class DirtyState final : public ForwardingBackend {
 public:
  explicit DirtyState(Backend& inner) : ForwardingBackend(inner), device_(inner.device()) {}

  Device& device() override { return device_; }

 private:
  struct NoCopies final : ForwardingDevice {
    using ForwardingDevice::ForwardingDevice;
    void copy_blocks(const BlockCopies& /*copies*/) override {}
  };

  NoCopies device_;
};

using Setting = std::tuple<Target, TinyModel>;

class Traces : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    const auto [target, model] = GetParam();
    if (const auto reason = why_unavailable(target, model)) GTEST_SKIP() << *reason;
    const DraftMethod method = model == TinyModel::kDeepSeek    ? DraftMethod::kDSpark
                               : model == TinyModel::kDenseBf16 ? DraftMethod::kNgram
                                                                : DraftMethod::kMtp;
    rig_.emplace(target == Target::kCpuAsGpu ? Target::kCpu : target, model, 1,
                 TinyDrafter{method, 3});
    if (target == Target::kCpuAsGpu) recording_.emplace(rig_->backend);
  }

  Backend& backend() { return recording_ ? static_cast<Backend&>(*recording_) : rig_->backend; }
  fs::path file(const char* name) const { return folder_.path() / name; }

  Json about() const {
    return {{"architecture", "tiny"},
            {"shape", {{"vocabulary", kVocabulary}}},
            {"device", "test"},
            {"layout", {{"tensor", 1}, {"pipeline", 1}, {"data", 1}}},
            {"arguments", Json::array()}};
  }

  std::vector<Transcript> traced(Backend& inner, const trace::TraceOptions& options,
                                 const EngineOptions& engine_options, bool together,
                                 const std::vector<Request>& requests = cast()) {
    trace::Tracer tracer(inner, options);
    trace::Recorder recorder(options, {}, about());
    Engine engine(tracer, *rig_->model, engine_options, {}, nullptr, &recorder);
    if (together) return run_together(engine, requests);
    std::vector<Transcript> transcripts;
    transcripts.reserve(requests.size());
    for (const Request& request : requests) transcripts.push_back(run_alone(engine, request));
    return transcripts;
  }

  std::vector<Json> records(const char* name, std::string_view wanted) const {
    std::vector<Json> found;
    trace::TraceReader(file(name)).read([&](const std::string& type, const Json& record) {
      if (type == wanted) found.push_back(record);
    });
    return found;
  }

  TempDir folder_;
  std::optional<Rig> rig_;
  std::optional<RecordingBackend> recording_;
};

TEST_P(Traces, AgreeHoweverRequestsAreServedAndChangeNoBit) {
  const auto plain = traced(backend(), {file("a")}, kPlain, false);
  const auto mixed =
      traced(backend(), {.file = file("b"), .check_finite = true}, kEverything, true);
  Engine untraced(backend(), *rig_->model, kEverything);
  const auto expected = run_together(untraced, cast());
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_EQ(first_difference(plain[i], expected[i]), "");
    EXPECT_EQ(first_difference(mixed[i], expected[i]), "");
  }
  const trace::Comparison comparison = trace::compare_traces(file("a"), file("b"));
  EXPECT_TRUE(comparison.differences.empty()) << describe(comparison);
  EXPECT_EQ(comparison.requests, 4);
  EXPECT_GT(comparison.values, 5 * 400);

  int replayed = 0;
  int verified = 0;
  for (const Json& step : records("b", "step")) {
    replayed += step["graph"].is_null() ? 0 : 1;
    for (const Json& member : step["requests"]) verified += member["kind"] == "verify" ? 1 : 0;
  }
  EXPECT_GT(replayed, 0);
  EXPECT_GT(verified, 0);
  for (const Json& op : records("b", "op"))
    EXPECT_NO_THROW(trace::NameList::parse(op["op"].get<std::string>(), trace::kTracedOps));
}

// Every hash of the replay, the drafter's too, must be the recorded one.
TEST_P(Traces, ReplayStepForStep) {
  EngineOptions options = kEverything;
  const int each = rig_->model->state_layout().state_blocks();
  options.max_model_len = 5 * kPageTokens;
  options.num_gpu_blocks_override = 2 * each + 5;
  std::vector<Request> requests = cast();
  std::swap(requests[0], requests[2]);
  // They start with one page and three, and each needs two more, so either outgrows the cache.
  requests[1].prompt = random_request(130, 0).prompt;
  requests[0].max_tokens = requests[1].max_tokens = 135;
  traced(backend(), {file("a")}, options, true, requests);

  ASSERT_NE(read_file(file("a")).find(R"("kind":"replay")"), std::string::npos)
      << "Nothing was preempted.";
  trace::TraceReader reader(file("a"));
  trace::Script script(reader);
  trace::Forcer forcer(backend());
  trace::Tracer tracer(forcer, {file("b")});
  trace::Recorder recorder({file("b")}, {}, about());
  replay(script, tracer, *rig_->model, {}, nullptr, recorder);
  for (const char* type : {"step", "op"}) {
    const std::vector<Json> recorded = records("a", type);
    const std::vector<Json> again = records("b", type);
    ASSERT_EQ(again.size(), recorded.size());
    for (size_t i = 0; i < again.size(); ++i) {
      // A drafter's pages also hold what it has only tried.
      if (again[i].value("phase", "") == "draft" && again[i]["tensor"] == "pages") continue;
      ASSERT_EQ(again[i], recorded[i]);
    }
  }
}

using GraphFaults = Traces;
using StateFaults = Traces;

TEST_P(GraphFaults, AStaleInputIsNamed) {
  traced(backend(), {file("a")}, kPlain, false);
  StaleGraphInput faulty(backend(), 1);
  EngineOptions with_graphs = kPlain;
  with_graphs.enforce_eager = false;
  traced(faulty, {file("b")}, with_graphs, false);
  const trace::Comparison comparison = trace::compare_traces(file("a"), file("b"));
  ASSERT_EQ(comparison.differences.size(), 4);
  EXPECT_EQ(comparison.differences[0].place, "position 300, layer 1, op linear");
  EXPECT_EQ(comparison.differences[1].place, "position 50, layer 1, op linear");
}

TEST_P(StateFaults, ASlotLeftDirtyIsNamed) {
  const TinyModel model = std::get<TinyModel>(GetParam());
  traced(backend(), {file("a")}, kPlain, false);
  DirtyState faulty(backend());
  traced(faulty, {file("b")}, kEverything, false);
  const trace::Comparison comparison = trace::compare_traces(file("a"), file("b"));
  ASSERT_EQ(comparison.differences.size(), 1);
  EXPECT_EQ(comparison.differences[0].request, R"("3")");
  EXPECT_EQ(comparison.differences[0].place,
            str("position 256, layer 0, op {}",
                model == TinyModel::kDeepSeek ? "sparse_attention" : "gated_delta"));
}

// These outgrow the first buffer, in a capture and in an eager step.
TEST_P(Traces, DumpWholeTensorsFromGraphs) {
  trace::TraceOptions options{file("b")};
  options.filter.dumps.names = {"norm_linear", "mx_linear", "attention", "sparse_attention",
                                "logits"};
  EngineOptions wide = kEverything;
  wide.max_num_seqs = 64;
  wide.max_num_batched_tokens = 1024;
  traced(backend(), {file("a")}, kPlain, false);
  traced(backend(), options, wide, true);
  const trace::Comparison comparison = trace::compare_traces(file("a"), file("b"));
  EXPECT_TRUE(comparison.differences.empty()) << describe(comparison);
  const size_t steps = records("b", "step").size();
  EXPECT_EQ(std::distance(fs::directory_iterator(options.dump_folder()), {}), steps);
}

TEST_P(Traces, TimelinesHaveEveryOpOfEveryStepAndNeverWait) {
  std::vector<Transcript> timed;
  uint64_t steps = 0;
  {
    trace::Timer timer(backend());
    trace::Recorder recorder({}, {.file = file("timeline"), .skipped_steps = 2}, about());
    Engine engine(timer, *rig_->model, kEverything, {}, nullptr, &recorder);
    const int waits = recording_ ? recording_->synchronizations() : 0;
    timed = run_together(engine, cast());
    EXPECT_EQ(recording_ ? recording_->synchronizations() : 0, waits);
    steps = engine.stats().steps;
  }
  Engine untimed(backend(), *rig_->model, kEverything);
  const auto expected = run_together(untimed, cast());
  for (size_t i = 0; i < expected.size(); ++i)
    EXPECT_EQ(first_difference(timed[i], expected[i]), "");

  std::map<int, std::set<std::string>> layers;  // By step.
  std::map<std::string, double> ends;           // By track.
  for (const Json& event : read_json_file(file("timeline"))) {
    if (event["ph"] != "X" || !event.contains("args")) continue;
    if (!event["args"].contains("layer")) continue;
    layers[event["args"]["step"]].insert(event["args"]["layer"]);
    EXPECT_GT(event["dur"], 0) << event;
    double& end = ends[event["tid"].dump()];
    EXPECT_GE(event["ts"].get<double>(), end - 0.01) << event;
    end = event["ts"].get<double>() + event["dur"].get<double>();
  }
  ASSERT_EQ(layers.size(), steps - 2);
  EXPECT_EQ(layers.begin()->first, 2);
  EXPECT_EQ(layers.rbegin()->second.size(), rig_->model->info().layers + 2);
}

std::string name_of_setting(const testing::TestParamInfo<Setting>& info) {
  const auto [target, model] = info.param;
  return name_of(target) + "_" + name_of(model);
}

const auto kTargets = testing::Values(Target::kCpuAsGpu, Target::kCuda, Target::kXpu);

INSTANTIATE_TEST_SUITE_P(, Traces,
                         testing::Combine(kTargets, testing::Values(TinyModel::kHybridMoeFp8,
                                                                    TinyModel::kDenseBf16,
                                                                    TinyModel::kDeepSeek)),
                         name_of_setting);

INSTANTIATE_TEST_SUITE_P(, GraphFaults,
                         testing::Combine(kTargets, testing::Values(TinyModel::kHybridMoeFp8,
                                                                    TinyModel::kDenseBf16)),
                         name_of_setting);
INSTANTIATE_TEST_SUITE_P(, StateFaults,
                         testing::Combine(kTargets, testing::Values(TinyModel::kHybridMoeFp8,
                                                                    TinyModel::kDeepSeek)),
                         name_of_setting);

}  // namespace
}  // namespace plait::test
