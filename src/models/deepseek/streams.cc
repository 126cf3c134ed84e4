#include "models/deepseek/streams.h"

#include <cmath>
#include <utility>

#include "base/format.h"

namespace plait::deepseek {

Connection Connection::load(const Parts& parts, const std::string& layer, const char* sublayer) {
  ModelBuilder& builder = parts.builder;
  const std::string prefix = str("{}hc_{}_", layer, sublayer);
  const int width = kStreams * parts.hidden();
  const float limit = std::sqrt(3.0F / static_cast<float>(width));
  return {.norm = builder.norm(str("{}{}_norm", layer, sublayer), parts.hidden()),
          .mixer = {.weights = builder.floats(prefix + "fn", {kMixWidth, width}, {-limit, limit}),
                    .base = builder.floats(prefix + "base", {kMixWidth}, {-0.5F, 0.5F}),
                    .scales = builder.floats(prefix + "scale", {3}, {0.25F, 0.5F}),
                    .iterations = parts.config.mixer_iterations,
                    .delta = parts.config.mixer_delta}};
}

Streams::Streams(Backend& backend, Scratch::Scope& scope, Tensor x, bool rounds)
    : Streams(backend, scope, x, rounds,
              std::array{scope.take(x.rows, kStreams * x.cols, x.dtype),
                         scope.take(x.rows, kMixWidth, DType::kF32)},
              false) {}

Streams::Streams(Backend& backend, Scratch::Scope& scope, Tensor x, bool rounds,
                 std::span<const Tensor> kept, bool resume)
    : backend_(backend),
      rounds_(rounds),
      streams_(kept[0]),
      mix_(kept[1]),
      result_(x),
      mixed_(resume),
      owed_(!resume) {
  input_.exact = scope.take(x.rows, x.cols, x.dtype);
  input_.rounded = rounds ? scope.take(x.rows, x.cols, x.dtype) : input_.exact;
}

void Streams::mix(MixStreamsArgs args) {
  args.streams = streams_;
  if (mixed_) args.mix = mix_;
  if (std::exchange(owed_, false)) args.y = result_;
  backend_.begin_phase(kMixing);
  backend_.mix_streams(args);
}

Input Streams::enter(const Connection& connection, Tensor mean) {
  mix({.mean = mean,
       .rounds_mean = rounds_,
       .norm = connection.norm,
       .out = input_.exact,
       .rounded = rounds_ ? input_.rounded : Tensor(),
       .mixer = connection.mixer,
       .next_mix = mix_});
  mixed_ = owed_ = true;
  return input_;
}

Tensor Streams::peek(const Connection& connection) {
  mix({.norm = connection.norm, .out = input_.exact});
  return input_.exact;
}

Tensor Streams::settle() {
  if (owed_) mix({});
  return streams_;
}

void Streams::leave() { mix({.out = result_}); }

void Streams::continue_from(const Streams& other) {
  mixed_ = other.mixed_;
  owed_ = false;
}

}  // namespace plait::deepseek
