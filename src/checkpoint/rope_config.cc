#include "checkpoint/rope_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/format.h"

namespace plait {
namespace {

constexpr int kMaxPositions = 1 << 28;
constexpr double kMaxFactor = 1e6;
constexpr double kTurn = 2 * std::numbers::pi;

// Scaling slows the pairs that turn too seldom to have been seen all the way round in training.
// `share` is 0 for a pair that is left alone, and 1 for one slowed by the whole factor.
float slow_down(float frequency, double factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  return static_cast<float>(frequency * (1 - share + share / factor));
}

void apply_llama3(const Settings& scaling, int trained_positions, RopeConfig& rope) {
  const double factor = scaling.number("factor", 1, kMaxFactor);
  const double low = scaling.number("low_freq_factor", 0, kMaxFactor);
  const double high = scaling.number("high_freq_factor", low, kMaxFactor);
  for (float& frequency : rope.frequencies) {
    const double turns = trained_positions * frequency / kTurn;
    frequency = slow_down(frequency, factor, (high - turns) / std::max(high - low, 1e-9));
  }
}

void apply_yarn(const Settings& scaling, int trained_positions, double theta, RopeConfig& rope) {
  const double factor = scaling.number("factor", 1, kMaxFactor,
                                       static_cast<double>(rope.max_positions) / trained_positions);
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_that_turns = [&](double turns) {
    return pairs * std::log(trained_positions / (turns * kTurn)) / std::log(theta);
  };
  double first = pair_that_turns(scaling.number("beta_fast", 1e-6, kMaxFactor, 32));
  double last = pair_that_turns(scaling.number("beta_slow", 1e-6, kMaxFactor, 1));
  if (scaling.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double span = last == first ? 1e-3 : last - first;
  for (int i = 0; i < std::ssize(rope.frequencies); ++i) {
    rope.frequencies[i] = slow_down(rope.frequencies[i], factor, (i - first) / span);
  }

  const auto sharpening = [&](double strength) { return 1 + 0.1 * strength * std::log(factor); };
  const double mscale = scaling.number("mscale", 0, 100, 0);
  const double mscale_all_dim = scaling.number("mscale_all_dim", 0, 100, 0);
  const double usual = mscale > 0 && mscale_all_dim > 0
                           ? sharpening(mscale) / sharpening(mscale_all_dim)
                           : sharpening(1);
  rope.magnitude = static_cast<float>(scaling.number("attention_factor", 1e-6, 100, usual));
  rope.max_positions = static_cast<int>(
      std::clamp<double>(trained_positions * factor, rope.max_positions, kMaxPositions));
}

}  // namespace

std::vector<float> rope_frequencies(double theta, int dims) {
  std::vector<float> frequencies;
  for (int i = 0; i < dims; i += 2) {
    // In FP32, as in training: far into a context, the last bit of a frequency shows in the angle.
    frequencies.push_back(1 / std::pow(static_cast<float>(theta), static_cast<float>(i) / dims));
  }
  return frequencies;
}

RopeConfig read_rope_config(const Settings& text, int head_dim, bool partial,
                            const char* theta_key) {
  // Three generations of transformers put these settings in three places. The first wins.
  const std::array places{text.child("rope_scaling"), text.child("rope_parameters"), text};
  const auto place_of = [&](const char* key) -> const Settings& {
    const Settings* first = &text;
    for (auto place = places.rbegin(); place != places.rend(); ++place) {
      if (place->has(key)) first = &*place;
    }
    return *first;
  };
  const Settings& scaling = places[places[0].keys().empty() ? 1 : 0];

  const double theta = place_of(theta_key).number(theta_key, 2, 1e15, 10000);
  const char* const share_key = "partial_rotary_factor";
  const Settings& share_place = place_of(share_key);
  if (!partial) share_place.expect(share_key, {"1"});
  const auto dims =
      static_cast<int>(head_dim * share_place.number(share_key, 0, 1, partial ? 0.25 : 1));
  if (dims == 0 || dims % 2 != 0) {
    share_place.refuse(share_key, str("That rotates {} of a head's {} values. Set it so that the "
                                      "number is even and not zero.",
                                      dims, head_dim));
  }

  RopeConfig rope{.frequencies = rope_frequencies(theta, dims),
                  .max_positions = text.integer("max_position_embeddings", 1, kMaxPositions)};

  scaling.ignore({"type"});
  const char* const type_key = scaling.has("rope_type") ? "rope_type" : "type";
  scaling.expect(type_key, {R"("default")", R"("llama3")", R"("yarn")"});
  const std::string type = scaling.has(type_key) ? scaling.text(type_key) : "default";
  if (type != "default") {
    const char* const key = "original_max_position_embeddings";
    const int trained = place_of(key).integer(key, 1, kMaxPositions, rope.max_positions);
    if (type == "llama3") apply_llama3(scaling, trained, rope);
    if (type == "yarn") apply_yarn(scaling, trained, theta, rope);
  }
  // A text token has the same position on all three axes, so their split does not matter.
  scaling.ignore({"mrope_section", "mrope_interleaved"});
  scaling.refuse_unread_keys();
  return rope;
}

}  // namespace plait
