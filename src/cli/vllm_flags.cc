#include "cli/vllm_flags.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <limits>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/format.h"

namespace plait {
namespace {

enum class Treatment : uint8_t {
  kTuning,  // Changes how vLLM works inside, and no answer.
  kAlways,  // Asks for what Plait always does, unless its value is not among `values`.
  kRefused,
};

struct Rule {
  Treatment treatment;
  bool takes_value;
  std::string_view names;  // Without dashes, and apart by spaces. A last * matches any ending.
  std::string_view values = {};  // With kAlways, apart by spaces.
  std::string_view reason = {};  // Why it, or another value, is refused.
};

constexpr bool kSwitch = false;
constexpr bool kValue = true;

// The first rule that names a flag applies.
constexpr auto kRules = std::to_array<Rule>({
    {Treatment::kTuning, kSwitch,
     "trust-remote-code async-scheduling enable-chunked-prefill enable-flashinfer-autotune "
     "disable-hybrid-kv-cache-manager disable-custom-all-reduce disable-cascade-attn "
     "skip-mm-profiling disable-log-requests enable-log-requests "
     "enable-log-outputs disable-uvicorn-access-log"},
    {Treatment::kTuning, kValue,
     "mm-encoder-tp-mode mm-processor-* limit-mm-per-prompt moe-backend attention-backend "
     "linear-backend all2all-backend distributed-executor-backend attention-config kernel-config "
     "compilation-config optimization-level max-cudagraph-capture-size block-size mamba-cache-mode "
     "swap-space api-server-count uvicorn-log-level max-log-len prefix-caching-hash-algo"},

    {Treatment::kAlways, kSwitch, "language-model-only enable-auto-tool-choice"},
    {Treatment::kAlways, kValue, "kv-offloading-backend", "native", "Plait has its own"},
    {Treatment::kAlways, kValue, "convert", "auto none embed", "use --runner pooling"},
    {Treatment::kAlways, kValue, "allowed-methods allowed-headers", R"(["*"])", "all are allowed"},

    {Treatment::kRefused, kValue, "max-num-queued-tokens", {}, "use --max-num-queued-reqs"},
    {Treatment::kRefused,
     kValue,
     "ssl-ca-certs ssl-cert-reqs ssl-ciphers enable-ssl-refresh middleware allow-credentials uds",
     {},
     "leave this to a proxy in front of Plait"},
    {Treatment::kRefused, kValue,
     "enable-lora lora-modules kv-transfer-config logits-processors tool-parser-plugin "
     "structured-outputs-config cpu-offload-gb download-dir"},
});

// Whether `word` is in the space-separated list.
bool listed(std::string_view list, std::string_view word) {
  while (!list.empty()) {
    const std::string_view entry = list.substr(0, list.find(' '));
    const std::string_view stem = entry.substr(0, entry.find('*'));
    if (stem.size() < entry.size() ? word.starts_with(stem) : word == entry) return true;
    list.remove_prefix(std::min(entry.size() + 1, list.size()));
  }
  return false;
}

const Rule* find_rule(std::string_view name) {
  const auto found =
      std::ranges::find_if(kRules, [&](const Rule& rule) { return listed(rule.names, name); });
  return found == kRules.end() ? nullptr : &*found;
}

[[noreturn]] void refuse(std::string_view flag, const Rule& rule) {
  throw ConfigError(str("{} is not implemented{}{}. Drop the flag.", flag,
                        rule.reason.empty() ? "" : ": ", rule.reason));
}

}  // namespace

ScreenedArguments screen_vllm_flags(const std::vector<std::string>& arguments) {
  ScreenedArguments screened;
  std::set<std::string> seen;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& argument = arguments[i];
    if (!argument.starts_with("--")) {
      screened.arguments.push_back(argument);
      continue;
    }
    const std::string flag = argument.substr(0, argument.find('='));
    const std::string name = flag.substr(2);

    const Rule* rule = find_rule(name);
    if (!rule && name.starts_with("no-")) {
      // Turning off a tuning changes nothing, and what is refused is off already.
      const Rule* positive = find_rule(name.substr(3));
      if (positive && positive->treatment != Treatment::kAlways) {
        screened.notices.push_back(str("{} has no effect in Plait.", flag));
        continue;
      }
    }
    if (!rule) {
      if (!seen.insert(name).second && name != "workload") {
        screened.notices.push_back(str("{} is given more than once. The last one counts.", flag));
      }
      screened.arguments.push_back(argument);
      continue;
    }

    if (rule->treatment == Treatment::kRefused) refuse(flag, *rule);
    std::string value;
    if (const size_t equals = argument.find('='); equals != std::string::npos) {
      if (!rule->takes_value) throw ConfigError(str("{} takes no value.", flag));
      value = argument.substr(equals + 1);
    } else if (rule->takes_value) {
      ++i;
      if (i == arguments.size() || arguments[i].starts_with("--")) {
        throw ConfigError(str("{} needs a value.", flag));
      }
      value = arguments[i];
    }
    if (rule->treatment == Treatment::kTuning) {
      screened.notices.push_back(str("{} tunes vLLM, and has no effect in Plait.", flag));
    } else if (rule->takes_value && !listed(rule->values, value)) {
      refuse(str("{} {}", flag, value), *rule);
    }
  }
  return screened;
}

std::vector<std::string> screened_flag_names() {
  std::vector<std::string> names;
  for (const Rule& rule : kRules) {
    for (const auto name : std::views::split(rule.names, ' '))
      names.push_back("--" + std::string(name.begin(), name.end()));
  }
  return names;
}

std::optional<int> parse_size(std::string_view text) {
  constexpr std::string_view kSuffixes = "kmgKMG";
  const size_t suffix = text.empty() ? std::string_view::npos : kSuffixes.find(text.back());
  double unit = 1;
  if (suffix != std::string_view::npos) {
    unit = std::pow(suffix < 3 ? 1000 : 1024, suffix % 3 + 1);
    text.remove_suffix(1);
  }
  if (suffix >= 3 && text.find('.') != std::string_view::npos) return std::nullopt;

  double count = 0;
  const char* begin = text.data();
  const char* end = begin + text.size();
  if (std::from_chars(begin, end, count, std::chars_format::fixed).ptr != end) return {};
  const double size = std::round(count * unit);
  if (!(size >= 1 && size <= std::numeric_limits<int>::max())) return std::nullopt;
  return static_cast<int>(size);
}

}  // namespace plait
