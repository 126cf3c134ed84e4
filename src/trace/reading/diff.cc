#include "trace/reading/diff.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>

#include "trace/reading/values.h"

namespace plait::trace {
namespace {

using RequestPair = std::pair<const RequestValues*, const RequestValues*>;

void require_alike(const TraceReader& a, const TraceReader& b) {
  for (const char* key : {"architecture", "shape"}) {
    if (a.header()[key] == b.header()[key]) continue;
    throw ConfigError(
        str("The traces are of models that differ in {}: {} has {}, and {} has {}. "
            "Trace one kind of model twice; its weights may differ.",
            key, a.name(), a.header()[key].dump(), b.name(), b.header()[key].dump()));
  }
}

bool split_alike(const TraceReader& a, const TraceReader& b) {
  const auto split = [](const TraceReader& reader) {
    Json layout = reader.header()["layout"];
    for (const char* key : {"pipeline", "data"}) {
      if (layout.is_object()) layout.erase(key);
    }
    return layout;
  };
  if (split(a) == split(b)) return true;
  for (const TraceReader* reader : {&a, &b}) {
    if (reader->header()["all_ops"] == true) continue;
    throw ConfigError(
        str("The traces' ranks split the layers differently, so their ops cannot be "
            "paired by name. Make {} again without --trace-ops.",
            reader->name()));
  }
  return false;
}

// By label, and the rest by prompt. Equal ones pair up in order.
std::vector<RequestPair> pair_up(const std::vector<RequestValues>& a,
                                 const std::vector<RequestValues>& b) {
  std::map<const RequestValues*, const RequestValues*> partners;
  const auto pair_by = [&](const auto& wanted, const auto& key_of) {
    std::map<decltype(key_of(a[0])), std::deque<const RequestValues*>> waiting;
    for (const RequestValues& request : a) {
      if (wanted(request) && !partners.contains(&request))
        waiting[key_of(request)].push_back(&request);
    }
    for (const RequestValues& request : b) {
      if (!wanted(request) || partners.contains(&request)) continue;
      auto& equals = waiting[key_of(request)];
      if (equals.empty()) continue;
      partners[partners[&request] = equals.front()] = &request;
      equals.pop_front();
    }
  };
  pair_by([](const RequestValues& r) { return r.label.has_value(); },
          [](const RequestValues& r) { return std::tie(r.label, r.choice); });
  pair_by([](const RequestValues&) { return true; },
          [](const RequestValues& r) { return std::tie(r.prompt, r.choice); });
  std::vector<RequestPair> pairs;
  for (const RequestValues& request : b) {
    if (partners.contains(&request)) pairs.emplace_back(partners[&request], &request);
  }
  return pairs;
}

double deviation(const Digest& a, const Digest& b) {
  if (a.non_finite != b.non_finite) return INFINITY;
  const auto apart = [](double x, double y, double size) {
    return x == y ? 0 : std::abs(x - y) / size;
  };
  const double peak = std::max({-a.least, a.greatest, -b.least, b.greatest});
  const double norm = std::max(a.norm, b.norm);
  // A sketch is one random sample of the error, and among many rows some are well above it.
  return std::max({apart(a.norm, b.norm, norm), apart(a.sketch, b.sketch, 2 * norm),
                   apart(a.least, b.least, peak), apart(a.greatest, b.greatest, peak)});
}

std::string name_of(const RequestValues& request) {
  const std::string choice = request.choice > 0 ? str(", choice {}", request.choice) : "";
  return (request.label ? Json(*request.label).dump() : str("{}", request.id)) + choice;
}

// How far into a pass it was made.
auto depth_of(const Value& value) { return std::pair(value.layer, value.index); }

// Rounding can tip a near tie between experts or records, which changes all that follows from it by
// more than any tolerance. But that touches some of an op's rows, and a fault touches most.
class NearTies {
 public:
  // In order of position.
  void note_choice(uint64_t request, const Value& value) {
    Tipped& tipped = tipped_[request];
    const auto least = tipped.empty() ? depth_of(value) : tipped.rbegin()->second;
    tipped[value.position] = std::min(least, depth_of(value));
  }

  void note_row(const Value& value, bool passed) { margins_[op_of(value)] += passed ? 1 : -1; }

  bool excuse(uint64_t request, const Value& value) {
    const Tipped& tipped = tipped_[request];
    const auto after = tipped.upper_bound(value.position);
    return after != tipped.begin() && std::prev(after)->second <= depth_of(value) &&
           margins_[op_of(value)] >= 0;
  }

 private:
  using Tipped = std::map<int, std::pair<int, int>>;  // From each position on, the earliest choice.
  using OpKey = std::array<int32_t, 4>;

  static OpKey op_of(const Value& value) {
    return {value.layer, value.role, value.ordinal, value.part};
  }

  std::map<uint64_t, Tipped> tipped_;
  std::map<OpKey, int> margins_;  // The rows of all requests that passed, less those that did not.
};

class Comparer {
 public:
  Comparer(const Texts& texts, std::optional<double> tolerance, bool forced, Comparison& result)
      : texts_(texts), tolerance_(tolerance), forced_(forced), result_(result) {}

  void add(const RequestValues& a, const RequestValues& b) {
    Compared& request = requests_.emplace_back(&b);
    for (const Value& ours : b.values) {
      if (request.last_position && ours.position > *request.last_position) break;
      for (const Value& theirs : std::ranges::equal_range(a.values, ours.key(), {}, &Value::key)) {
        if (theirs.width != ours.width) refuse_widths(theirs, ours);
        tolerance_ ? compare_sizes({&theirs, &ours}, request)
                   : compare_bits({&theirs, &ours}, request);
      }
    }
  }

  void finish() {
    std::multimap<uint64_t, Difference> by_step;
    for (auto& [request, apart, last_position] : requests_) {
      const uint64_t id = request->id;
      result_.excused += std::erase_if(apart, [&](const Pair& pair) {
        return pair.a->digest.non_finite == pair.b->digest.non_finite && ties_.excuse(id, *pair.b);
      });
      if (apart.empty() && last_position) {
        result_.notes.push_back(
            str("Request {} drew different tokens at position {}, so later ones "
                "are not compared.",
                name_of(*request), *last_position));
      }
      if (apart.empty()) continue;
      const auto [a, b] = std::ranges::min(apart, {}, [](const Pair& pair) {
        return std::tuple(pair.b->position, depth_of(*pair.b), pair.b->rank);
      });
      by_step.emplace(b->step, Difference{name_of(*request),
                                          describe_place(b->position, b->layer, texts_[b->op]),
                                          show('A', *a) + show('B', *b)});
    }
    for (auto& entry : by_step) result_.differences.push_back(std::move(entry.second));
  }

 private:
  struct Pair {
    const Value* a;
    const Value* b;
  };

  struct Compared {
    const RequestValues* request;  // In the second trace.
    std::vector<Pair> apart;
    std::optional<int> last_position;  // That is worth comparing.
  };

  void compare_bits(Pair pair, Compared& request) {
    ++result_.values;
    if (pair.a->digest.hash == pair.b->digest.hash) return;
    request.apart.push_back(pair);
    request.last_position = pair.b->position;
  }

  void compare_sizes(Pair pair, Compared& request) {
    const Value& b = *pair.b;
    const bool equal = pair.a->digest.hash == b.digest.hash;
    if (b.kind == Value::kChoice && !equal) ties_.note_choice(request.request->id, b);
    if (b.kind == Value::kToken && !equal && !forced_) request.last_position = b.position;
    if (b.kind != Value::kReal) return;
    ++result_.values;
    const double apart = equal ? 0 : deviation(pair.a->digest, b.digest);
    ties_.note_row(b, apart <= *tolerance_);
    if (apart <= *tolerance_) {
      result_.greatest = std::max(result_.greatest, apart);
    } else {
      request.apart.push_back(pair);
    }
  }

  [[noreturn]] void refuse_widths(const Value& a, const Value& b) const {
    throw ConfigError(
        str("The traces are of models that differ in shape: in layer {}, op {} gives "
            "{} values in one and {} in the other. Trace one kind of model twice; its "
            "weights may differ.",
            layer_name(b.layer), texts_[b.op], a.width, b.width));
  }

  std::string show(char trace, const Value& value) const {
    const Digest& digest = value.digest;
    const std::string where =
        str("  {}  step {}, rank {}, {}", trace, value.step, value.rank, texts_[value.tensor]);
    if (value.kind == Value::kToken)
      return str("{} {}\n", where, static_cast<int32_t>(digest.hash));
    return str("{}: hash {:016x}, min {}, max {}, norm {}, not finite {}\n", where, digest.hash,
               digest.least, digest.greatest, digest.norm, digest.non_finite);
  }

  const Texts& texts_;
  std::optional<double> tolerance_;
  bool forced_;
  Comparison& result_;
  std::vector<Compared> requests_;
  NearTies ties_;
};

}  // namespace

Comparison compare_traces(const std::filesystem::path& a, const std::filesystem::path& b,
                          std::optional<double> tolerance) {
  TraceReader first(a);
  TraceReader second(b);
  require_alike(first, second);
  const bool whole = !split_alike(first, second);
  Texts texts;
  const std::vector<RequestValues> theirs = read_values(first, texts, whole);
  const std::vector<RequestValues> ours = read_values(second, texts, whole);
  const std::vector<RequestPair> pairs = pair_up(theirs, ours);

  Comparison result{.requests = static_cast<int>(pairs.size())};
  Comparer comparer(texts, tolerance, second.header().contains("replays"), result);
  for (const auto& [one, other] : pairs) comparer.add(*one, *other);
  comparer.finish();
  if (result.values == 0) {
    throw ConfigError(
        str("{} and {} have nothing in common. Send both servers the same prompts or "
            "the same request_id, with filters that overlap.",
            first.name(), second.name()));
  }
  if (pairs.size() < std::max(theirs.size(), ours.size())) {
    result.notes.push_back(str("Requests without a partner: {} in A, {} in B.",
                               theirs.size() - pairs.size(), ours.size() - pairs.size()));
  }
  if (result.excused > 0) {
    result.notes.push_back(
        str("{} values lie further apart, but follow a different choice of experts or records.",
            result.excused));
  }
  if (whole)
    result.notes.emplace_back(
        "The ranks split the layers differently, so only residuals and logits are compared.");
  if (!tolerance && !result.differences.empty() &&
      (whole || first.header()["device"] != second.header()["device"]))
    result.notes.emplace_back("Devices and layouts round differently. Try --tolerance 0.25.");
  return result;
}

std::string describe(const Comparison& comparison) {
  std::string text;
  if (comparison.differences.empty()) {
    text = str("Equal: {} values of {} requests{}\n", comparison.values, comparison.requests,
               comparison.greatest > 0 ? str(", within {:.2g}", comparison.greatest) : "");
  } else {
    const Difference& first = comparison.differences.front();
    text = str("Request {} first differs at {}\n{}{} of {} requests differ.\n", first.request,
               first.place, first.details, comparison.differences.size(), comparison.requests);
  }
  for (const std::string& note : comparison.notes) text += note + '\n';
  return text;
}

}  // namespace plait::trace
