// The ops of ops/streams.h and ops/ngrams.h.
#include <algorithm>
#include <array>

#include "ops/host/rows.h"
#include "ops/host_backend.h"

namespace plait {
namespace {

using namespace host;
using Mix = std::array<float, kMixWidth>;

// Divides each row of A, or each column, by its sum plus delta.
void balance(float* a, int along, int across, float delta) {
  for (int line = 0; line < kStreams; ++line, a += across) {
    float sum = 0;
    for (int i = 0; i < kStreams; ++i) sum += a[i * along];
    for (int i = 0; i < kStreams; ++i) a[i * along] /= sum + delta;
  }
}

Mix find_mix(const StreamMixer& mixer, Floats streams, float epsilon) {
  const auto width = static_cast<int>(streams.size());
  const float factor = inverse_rms(streams, epsilon);
  Mix mix;
  for (int i = 0; i < kMixWidth; ++i) {
    const float z = dot(mixer.weights + i * width, streams.data(), width) * factor;
    mix[i] = mixer.scales[std::min(i / kStreams, 2)] * z + mixer.base[i];
  }
  float* a = &mix[2 * kStreams];
  for (int i = 0; i < kStreams; ++i) {
    mix[i] = sigmoid(mix[i]) + mixer.delta;
    mix[kStreams + i] = 2 * sigmoid(mix[kStreams + i]);
    const Floats row(a + i * kStreams, kStreams);
    const float peak = std::ranges::max(row);
    for (float& value : row) value = std::exp(value - peak);
  }
  balance(a, 1, kStreams, 0);
  for (float& value : Floats(a, kStreams * kStreams)) value += mixer.delta;
  for (int iteration = 0; iteration < mixer.iterations; ++iteration) {
    if (iteration > 0) balance(a, 1, kStreams, mixer.delta);
    balance(a, kStreams, 1, mixer.delta);
  }
  return mix;
}

// out = Σ weights[i · step] · X_i
Floats weigh(Floats streams, const float* weights, int step, float* out) {
  const size_t width = streams.size() / kStreams;
  std::fill_n(out, width, 0.0F);
  for (int i = 0; i < kStreams; ++i) add_scaled(out, &streams[i * width], weights[i * step], width);
  return {out, width};
}

// `memory` has room for the streams twice, and for y.
void mix_row(const MixStreamsArgs& args, int row, float* memory) {
  const int width = args.streams.cols / kStreams;
  const Floats streams(memory, args.streams.cols);
  float* spare = memory + streams.size();
  Mix mix{1};
  if (!args.mix.empty()) read_row(args.mix, row, mix.data());

  if (args.y.empty()) {
    read_row(args.streams, row, streams.data());
  } else {
    const Floats y = read_row(args.y, row, spare + streams.size());
    const Floats old = args.mix.empty() ? Floats() : read_row(args.streams, row, spare);
    for (int j = 0; j < kStreams; ++j) {
      float* own = &streams[j * width];
      if (old.empty()) {
        std::ranges::copy(y, own);
      } else {
        weigh(old, &mix[2 * kStreams + j], kStreams, own);
        add_scaled(own, y.data(), mix[kStreams + j], width);
      }
    }
    write_row(args.streams, row, streams);
  }

  if (!args.mean.empty()) {
    constexpr float kShare = 1.0F / kStreams;
    write_row(args.mean, row, weigh(streams, &kShare, 0, spare), f8_if(args.rounds_mean));
  }
  if (!args.out.empty()) {
    const Floats out = weigh(streams, mix.data(), 1, spare);
    round_to(args.out.dtype, out);
    normalize(out, args.norm);
    write_row(args.out, row, out);
    if (!args.rounded.empty()) write_row(args.rounded, row, out, Rounding::kF8);
  }
  if (!args.next_mix.empty()) {
    mix = find_mix(args.mixer, streams, args.norm.epsilon);
    write_row(args.next_mix, row, mix);
  }
}

}  // namespace

void HostBackend::mix_streams(const MixStreamsArgs& args) {
  for_each(pool(), scratch(), args.streams.rows, 3 * args.streams.cols,
           [&](int row, float* memory) { mix_row(args, row, memory); });
}

void HostBackend::gate_streams(const GateStreamsArgs& args) {
  const int width = args.streams.cols / kStreams;
  for_each(pool(), scratch(), args.streams.rows, args.streams.cols + args.kv.cols,
           [&](int row, float* memory) {
             const Floats streams = read_row(args.streams, row, memory);
             const Floats kv = read_row(args.kv, row, memory + streams.size());
             for (int i = 0; i < kStreams; ++i) {
               const Floats x = streams.subspan(i * width, width);
               const Floats key = kv.subspan(i * width, width);
               normalize(key, {args.weights + i * width, args.epsilon});
               const float z = dot(x.data(), key.data(), width) * inverse_rms(x, args.epsilon) /
                               std::sqrt(static_cast<float>(width));
               const float gate =
                   sigmoid(std::copysign(std::sqrt(std::max(std::fabs(z), 1e-6F)), z));
               add_scaled(x.data(), &kv[kStreams * width], gate, width);
             }
             write_row(args.streams, row, streams);
           });
}

// The tables are in this device's memory already.
void HostBackend::stage_ngrams(const StageNgramsArgs& /*args*/) {}

void HostBackend::take_ngrams(const TakeNgramsArgs& args) {
  const NgramLookup& lookup = *args.lookup;
  const int width = args.out.cols;
  for_each(pool(), scratch(), args.out.rows, 2 * width, [&](int row, float* values) {
    const RowInfo& info = args.batch->rows[row];
    std::array<int32_t, kMostNgramTokens> tokens;
    tokens.fill(kBeforeStart);
    if (info.slot != kPaddingSlot) {
      last_tokens(&args.batch->slots.token(info.slot, 0), info.position, lookup.order,
                  tokens.data());
    }
    auto* entry = reinterpret_cast<std::byte*>(values + width);
    lookup.gather(args.table, tokens.data(), entry);
    lookup.format().decode(entry, values);
    write_row(args.out, row, Floats(values, width), f8_if(args.rounds));
  });
}

}  // namespace plait
