// DeepSeek-V4.1 against the values inside its reference implementation. The fixture's README has
// the names and the tolerances. Each test records its largest error, which --gtest_output=xml
// shows.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "backends/reference/backend.h"
#include "base/format.h"
#include "checkpoint/model_config.h"
#include "models/deepseek/parts.h"
#include "models/deepseek/recorder.h"
#include "models/deepseek/session.h"
#include "models/load.h"
#include "support/paths.h"
#include "trace/profiler.h"

namespace plait::test {
namespace {

constexpr double kF32Tolerance = 2e-4;

Table joined(Table first, const Table& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// From a flag for each block to the form of ChooseEntriesArgs::out.
Table listed(const Table& flags, size_t kept) {
  Table lists;
  for (const Row& row : flags) {
    Row& list = lists.emplace_back();
    for (int block = 0; block < std::ssize(row); ++block) {
      if (row[block] != 0) list.push_back(block);
    }
    list.resize(std::max(list.size(), kept), kNoEntry);
  }
  return lists;
}

class DeepSeekFixture : public testing::Test {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(folder_)) GTEST_SKIP() << folder_ << " is absent";
    std::filesystem::create_symlink(folder_ / "expected.safetensors",
                                    links_.path() / "model.safetensors");
    expected_.emplace(links_.path());
  }

  void TearDown() override { RecordProperty("largest_error", str("{:.3g}", largest_error_)); }

  Table expected(const std::string& name) const {
    const StoredTensor* tensor = expected_->find(name);
    if (tensor == nullptr) throw std::runtime_error("The fixture has no " + name);
    return table_of(*tensor);
  }

  std::vector<int32_t> integers(const std::string& name) const {
    std::vector<int32_t> values;
    for (const Row& row : expected(name)) values.push_back(static_cast<int32_t>(row[0]));
    return values;
  }

  std::unique_ptr<Model> load(bool rounds, DraftMethod method = DraftMethod::kNone) const {
    LoadOptions options{.folder = folder_,
                        .formats = {.activations = DType::kF32},
                        .speculation = {.method = method}};
    if (!rounds) options.state.cache = DType::kBF16;
    return load_model(options, *backend_);
  }

  void expect_within(const std::string& name, const Table& got, const Table& want,
                     double tolerance) {
    const std::vector<double> errors = row_errors(got, want);
    const auto first =
        std::ranges::find_if(errors, [&](double error) { return error > tolerance; });
    largest_error_ = std::max(largest_error_, std::ranges::max(errors));
    EXPECT_LE(std::ranges::max(errors), tolerance)
        << name << ", first in row " << first - errors.begin();
  }

  // Returns how many of the fixture's tensors that is. Integers must be equal, and so pass too.
  int expect_all_values(const std::string& prompt, Recorder& recorder) {
    int count = 0;
    for (const StoredTensor& tensor : expected_->tensors()) {
      if (!tensor.name.starts_with(prompt + ".layers.") && tensor.name != prompt + ".engram_rows")
        continue;
      expect_within(tensor.name, recorder.seen[tensor.name.substr(prompt.size() + 1)],
                    table_of(tensor), kF32Tolerance);
      ++count;
    }
    const std::string blocks = prompt + ".candidate_blocks";
    expect_within(blocks, recorder.seen["candidate_blocks"], listed(expected(blocks), 4), 0);
    return count + 1;
  }

  std::filesystem::path folder_ = shared_dir() / "fixtures/deepseek-v4.1-tiny";
  TempDir links_;
  std::optional<Safetensors> expected_;
  std::unique_ptr<Backend> backend_ = reference::make_backend();
  double largest_error_ = 0;
};

TEST_F(DeepSeekFixture, TheThreeRoundings) {
  for (const auto& [name, rounding] : {std::pair("quant.f8", Rounding::kF8),
                                       {"quant.f4", Rounding::kF4},
                                       {"quant.n4", Rounding::kN4}}) {
    Table got;
    for (const Row& row : expected("quant.input")) {
      std::vector<float> values(row.begin(), row.end());
      round_groups(rounding, values);
      got.emplace_back(values.begin(), values.end());
    }
    expect_within(name, got, expected(name), 0);
  }
}

// Its multipliers are beyond a double's precision.
TEST_F(DeepSeekFixture, EngramsMultipliersAndPrimes) {
  const NgramLookup lookup = read_model_config(folder_ / "config.json").deepseek->engram;
  for (const auto& [name, member] : {std::pair("engram.multipliers", &NgramTable::multipliers),
                                     {"engram.primes", &NgramTable::primes}}) {
    std::vector<uint64_t> got;
    for (const NgramTable& table : lookup.tables)
      std::ranges::copy(table.*member, std::back_inserter(got));
    const std::string_view bytes = expected_->find(name)->bytes;
    std::vector<uint64_t> want(bytes.size() / sizeof(uint64_t));
    std::ranges::copy(bytes, reinterpret_cast<char*>(want.data()));
    EXPECT_EQ(got, want) << name;
  }
}

TEST_F(DeepSeekFixture, EveryValueInOneStep) {
  const auto model = load(false);
  for (const auto& [prompt, tensors] : {std::pair<std::string, int>("p0", 68), {"p1", 15}}) {
    const std::vector<int32_t> tokens = integers(prompt + ".input_ids");
    Recorder recorder(*backend_);
    const Table logits = Session(recorder, *model, tokens).prompt(static_cast<int>(tokens.size()));
    EXPECT_EQ(expect_all_values(prompt, recorder), tensors);
    expect_within(prompt + ".logits", logits, expected(prompt + ".logits"), kF32Tolerance);
  }
}

TEST_F(DeepSeekFixture, EveryValueInChunksAndThenRowByRow) {
  const auto model = load(false);
  const std::vector<int32_t> tokens = integers("p0.input_ids");
  Recorder recorder(*backend_);
  Session session(recorder, *model, tokens);
  Table logits = session.prompt(kPageTokens);
  logits = joined(logits, session.prompt(integers("p0.prompt_len")[0] - kPageTokens));
  while (session.length() < std::ssize(tokens)) logits = joined(logits, session.generate(1));
  expect_all_values("p0", recorder);
  expect_within("p0.logits", logits, expected("p0.logits"), kF32Tolerance);
}

TEST_F(DeepSeekFixture, TheReachIsEnoughAndNoRowLessIs) {
  const auto model = load(false);
  const std::vector<int32_t> tokens = integers("p0.input_ids");
  const int rows = integers("p0.prompt_len")[0];
  const auto last_and_next = [&](int reached) {
    Session session(*backend_, *model, tokens);
    const Row last = session.prompt_end(rows, reached);
    return joined({last}, session.generate(3));
  };
  const int reach = model->info().reach;
  ASSERT_LT(reach, rows);
  const Table whole = last_and_next(rows);
  expect_within("The logits", last_and_next(reach), whole, 0);
  EXPECT_GT(row_errors(last_and_next(reach - 1), whole)[0], 0);
}

TEST_F(DeepSeekFixture, EachSublayerWithRounding) {
  const auto model = load(true);
  const std::vector<int32_t> tokens = integers("p0.input_ids");
  Recorder recorder(*backend_);
  for (const std::string name : {"layers.1.attn_in", "layers.1.ffn_in"})
    recorder.fed[name] = expected("p0.rounded." + name);
  Session(recorder, *model, tokens).prompt(static_cast<int>(tokens.size()));
  for (const std::string value : {"records", "index_keys", "attn_out", "ffn_out"}) {
    const std::string name = "layers.1." + value;
    const std::vector<double> errors =
        row_errors(recorder.seen[name], expected("p0.rounded." + name));
    const auto close = std::ranges::count_if(errors, [](double error) { return error <= 1e-4; });
    largest_error_ = std::max(largest_error_, std::ranges::max(errors));
    EXPECT_GE(close * 100, std::ssize(errors) * 80) << name;
  }
}

class DrawWatcher final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  void sample(const SampleArgs& args) override {
    std::ranges::copy(table_of(args.logits)[0], std::back_inserter(logits));
    inner_.sample(args);
  }

  Row logits;
};

// The rejected drafts of each round must leave no trace in the next.
TEST_F(DeepSeekFixture, TheDraftsAndTheirLogits) {
  const auto model = load(false, DraftMethod::kDSpark);
  for (const std::string prompt : {"p0", "p1"}) {
    DrawWatcher watcher(*backend_);
    Session session(watcher, *model, integers(prompt + ".input_ids"));
    Table drafts;
    Table logits;
    for (const int last : integers(prompt + ".draft.position")) {
      const int rows = last + 1 - session.length();
      ASSERT_GE(rows, 0);
      if (rows > 0) session.length() == 0 ? session.prompt(rows) : session.generate(rows);
      drafts.push_back(session.verify(model->info().most_drafts));
      logits.push_back(std::exchange(watcher.logits, {}));
    }
    expect_within(prompt + ".draft.tokens", drafts, expected(prompt + ".draft.tokens"), 0);
    expect_within(prompt + ".draft.logits", logits, expected(prompt + ".draft.logits"),
                  kF32Tolerance);
  }
}

TEST_F(DeepSeekFixture, EveryOpOfAPassBelongsToAPart) {
  const auto model = load(true);
  Profiler profiler(*backend_, [](const StepShape&) { return true; });
  Session(profiler, *model, integers("p0.input_ids")).prompt(40);
  const PhaseProfile& prefill = profiler.finish().prefill;
  std::set<std::string> labels;
  int64_t calls = 0;
  for (const OpProfile& part : prefill.parts()) {
    labels.insert(part.label);
    calls += part.calls;
  }
  using namespace deepseek;
  for (const std::string_view part : {kAttention, kCompressor, kIndexer, kCandidates, kExperts,
                                      kMixing, kEngram, kStaging, kEnds}) {
    EXPECT_EQ(labels.erase(std::string(part)), 1) << part;
  }
  EXPECT_TRUE(labels.empty());
  EXPECT_EQ(calls, prefill.total().calls - 1);  // begin_step comes before the model.
}

}  // namespace
}  // namespace plait::test
