#include "parallel/divisible.h"

#include <array>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

using Outline = std::function<void(const Layout&, int)>;

struct Size {
  const char* flag;
  int Layout::* value;
};

// Each depends only on those before it.
constexpr std::array<Size, 4> kSizes{{{"--tensor-parallel-size", &Layout::tensor},
                                      {"--decode-context-parallel-size", &Layout::context},
                                      {"--cp-kv-cache-interleave-size", &Layout::interleave},
                                      {"--pipeline-parallel-size", &Layout::pipeline}}};
constexpr int kLargestTried = 64;

// What the first rank can cut, the others can too.
std::optional<std::string> objection(const Layout& layout, const Outline& outline) {
  try {
    check(layout);
    outline(layout, 0);
    return std::nullopt;
  } catch (const ConfigError& error) {
    return error.what();
  }
}

std::string sizes_that_work(Layout layout, const Size& size, const Outline& outline) {
  std::string list;
  int first = 0;  // Of the run of sizes that is open.
  for (int value = 1; value <= kLargestTried + 1; ++value) {
    layout.*size.value = value;
    if (value <= kLargestTried && !objection(layout, outline)) {
      if (first == 0) first = value;
    } else if (first > 0) {
      list += str("{}{}", list.empty() ? "" : ", ", first);
      if (value - first > 1) list += str("{}{}", value - first > 2 ? " to " : ", ", value - 1);
      first = 0;
    }
  }
  return list;
}

}  // namespace

void require_divisible(const Layout& layout, const Outline& outline) {
  if (!objection(layout, outline)) return;
  Layout part{.whole_experts = layout.whole_experts};
  for (const Size& size : kSizes) {
    part.*size.value = layout.*size.value;
    if (const std::optional<std::string> reason = objection(part, outline)) {
      throw ConfigError(str("{} {} does not fit this model. {} These sizes do: {}.", size.flag,
                            layout.*size.value, *reason, sizes_that_work(part, size, outline)));
    }
  }
}

}  // namespace plait
