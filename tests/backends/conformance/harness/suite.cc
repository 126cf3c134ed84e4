#include "backends/conformance/harness/suite.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "backends/reference/backend.h"

namespace plait::conformance {
namespace {

struct Entry {
  std::string op;
  std::string name;
  std::function<void(Rig&)> body;
  Case::Judge judge;
  std::optional<std::vector<Grid>> expected;
};

std::deque<Entry>& entries() {
  static std::deque<Entry> list;
  return list;
}

Entry* running = nullptr;

// A back end is made when its first test runs, and serves all of them.
struct Subject {
  Target target;
  std::unique_ptr<Backend> backend;
};

class ConformanceTest : public testing::Test {
 public:
  ConformanceTest(Entry& entry, Subject& subject) : entry_(entry), subject_(subject) {}

  void TestBody() override {
    if (const auto reason = subject_.target.unavailable_reason()) GTEST_SKIP() << *reason;
    if (!subject_.backend) subject_.backend = subject_.target.make();
    Rig rig(*subject_.backend, subject_.target.short_fp8_sums);
    running = &entry_;
    entry_.body(rig);
  }

 private:
  Entry& entry_;
  Subject& subject_;
};

// Their code in ops/host/ is the same whatever the CPU's instruction set.
bool ignores_instruction_set(std::string_view op) {
  constexpr std::array kOps{"mx_norm",          "mix_streams",  "gate_streams",  "pool_groups",
                            "store_entries",    "turn_queries", "score_entries", "choose_entries",
                            "sparse_attention", "ngrams"};
  return std::ranges::find(kOps, op) != kOps.end();
}

void add_tests(Subject& subject, bool everything) {
  for (Entry& entry : entries()) {
    const std::string name = entry.op + "." + entry.name;
    const auto in_name = [&](const std::string& part) { return name.find(part) != name.npos; };
    if (std::ranges::any_of(subject.target.lacks, in_name)) continue;
    const bool too_large = entry.name.starts_with("large_") && !subject.target.is_gpu;
    const bool circular = subject.target.name == "reference" && entry.judge == Case::kReference;
    const bool repeated =
        subject.target.name.starts_with("cpu_") && ignores_instruction_set(entry.op);
    if ((too_large || circular || repeated) && !everything) continue;
    testing::RegisterTest((subject.target.name + "/" + entry.op).c_str(), entry.name.c_str(),
                          nullptr, nullptr, __FILE__, __LINE__,
                          [&] { return new ConformanceTest(entry, subject); });
  }
}

int run_suite(bool everything) {
  std::deque<Subject> subjects;
  subjects.push_back({{.name = "reference", .make = reference::make_backend, .lacks = {}}});
  for (Target& target : targets()) subjects.push_back({std::move(target)});
  for (Subject& subject : subjects) add_tests(subject, everything);
  return RUN_ALL_TESTS();
}

}  // namespace

Case::Case(std::string op, std::string name, std::function<void(Rig&)> body, Judge judge) {
  entries().push_back({std::move(op), std::move(name), std::move(body), judge});
}

std::vector<Grid> on_reference(const std::function<std::vector<Grid>(Rig&)>& compute) {
  if (!running->expected) {
    const auto backend = reference::make_backend();
    Rig rig(*backend);
    running->expected = compute(rig);
  }
  return *running->expected;
}

}  // namespace plait::conformance

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const bool everything = argc == 2 && std::string_view(argv[1]) == "--everything";
  if (argc > 1 && !everything) {
    std::fputs("The options are --everything and GoogleTest's own.\n", stderr);
    return 2;
  }
  return plait::conformance::run_suite(everything);
}
