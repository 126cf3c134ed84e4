// Hyper-connections: a row is kStreams residual streams X_i, side by side. Each sublayer reads a
// mix of them, and its result goes back to them all.
//
// A row's mix is kMixWidth floats: the weights p_i with which the next sublayer reads, the weights
// w_j of this one's result, and the matrix A_ij from stream i to stream j.
#pragma once

#include "base/tensor.h"
#include "ops/norm.h"

namespace plait {

inline constexpr int kStreams = 4;
inline constexpr int kMixWidth = kStreams * (2 + kStreams);

// With z = weights · (all the streams, normalised as one vector without a weight), and with
// z' = scale · z + base, where each of the three parts has a scale:
//   p = sigmoid(z') + delta,  w = 2 sigmoid(z'),  A = (softmax of z' over j) + delta.
// Then each of A's columns is divided by its sum plus delta, and iterations − 1 times each row is,
// and each column again. A back end may keep only 16 significant bits of the weights.
struct StreamMixer {
  const float* weights = nullptr;  // [kMixWidth, kStreams · D]. All three are on the device.
  const float* base = nullptr;     // [kMixWidth]
  const float* scales = nullptr;   // [3]
  int iterations = 0;
  float delta = 0;
};

// What lies between two sublayers. Each step needs its tensor, and rounds to that tensor's type.
//  1. X_j ← w_j · y + Σ_i A_ij · X_i
//  2. mean = Σ_i X_i / kStreams
//  3. out = Σ_i p_i · X_i. If the norm has weights, out is then normalised, and `rounded` is that
//     with Rounding::kF8.
//  4. next_mix, from the mixer, which needs such a norm for its epsilon.
struct MixStreamsArgs {
  Tensor streams;  // [rows, kStreams · D], where D is a multiple of 32.
  // F32 [rows, kMixWidth]. Empty before the first sublayer: then p = (1, 0, …), and y is copied to
  // all the streams.
  Tensor mix;
  Tensor y;  // [rows, D], like the next three.
  Tensor mean;
  bool rounds_mean = false;
  Norm norm;
  Tensor out;  // It may be y.
  Tensor rounded;
  StreamMixer mixer;
  Tensor next_mix;  // It may be `mix`.
};

// Engram's update. A row of kv is a key k_i for each stream, and then a value v. With X_i and k_i
// normalised without a weight, z_i = Σ X_i ⊙ weights_i ⊙ k_i / √D, and
//   X_i ← X_i + sigmoid(sign(z_i) · √max(|z_i|, 10⁻⁶)) · v
struct GateStreamsArgs {
  Tensor streams;
  Tensor kv;                       // [rows, (kStreams + 1) · D]
  const float* weights = nullptr;  // [kStreams, D], on the device.
  float epsilon = 0;
};

}  // namespace plait
