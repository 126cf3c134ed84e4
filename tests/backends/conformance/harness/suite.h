// The conformance suite: every op of every back end, against the reference.
//
// A test is called BACKEND/OP.CASE, so --gtest_filter='cuda/attention.*:-*.large_*' picks the small
// attention cases of one back end. Cases called large_* have real models' sizes and run on GPUs
// only, unless --everything is given.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backends/conformance/harness/rig.h"

namespace plait::conformance {

struct Target {
  std::string name;
  std::function<std::unique_ptr<Backend>()> make;
  // Why it cannot run on this machine.
  std::function<std::optional<std::string>()> unavailable_reason = [] { return std::nullopt; };
  bool is_gpu = false;
  bool short_fp8_sums = false;
  // It has no kernels for a case if OP.CASE has any of these in it.
  std::vector<std::string> lacks = {"e5m2"};
};

// The back ends in this build, apart from the reference.
std::vector<Target> targets();

// A static one adds a test for each back end.
class Case {
 public:
  enum Judge : uint8_t {
    kReference,
    kKnownAnswer,  // The test knows the right result itself, so it checks the reference too.
  };

  Case(std::string op, std::string name, std::function<void(Rig&)> body, Judge judge = kReference);
};

// What `compute` gives on the reference. It is worked out once for a case, which may ask only once.
std::vector<Grid> on_reference(const std::function<std::vector<Grid>(Rig&)>& compute);

}  // namespace plait::conformance
