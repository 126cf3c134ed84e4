// Attention, with its norms, rotation, store and gate. bench/torch_ops.py has the same cases.
#include <cmath>
#include <string>
#include <vector>

#include "harness.h"
#include "step.h"

namespace plait::bench {
namespace {

void time_attention(Case& c, const AttentionShape& shape, const Load& load) {
  const int rows = load.seqs * load.rows;
  const int width = shape.heads * shape.head_dim;
  const int kv_width = shape.kv_heads * shape.head_dim;
  const int q_width = shape.gated ? 2 * width : width;
  const double start = (load.min_start + load.max_start) / 2.0;
  const double cache_bytes = load.seqs * (start + load.rows) * shape.cache().unit_bytes;
  const Cost cost{.bytes = cache_bytes + 2.0 * rows * (q_width + 2 * kv_width + width),
                  .flops = 4.0 * rows * width * (start + (load.rows + 1) / 2.0)};

  const int copies = Case::cold_copies(cost.bytes);
  const Step step(c, std::vector<StateDecl>(copies, shape.cache()), load);
  std::vector<float> frequencies(32);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = std::pow(1e7F, -static_cast<float>(i) / frequencies.size());
  }
  const Norm norm{.weight = c.floats(std::vector<float>(shape.head_dim, 1)), .epsilon = 1e-6F};
  const Tensor qkv = c.random(rows, q_width + 2 * kv_width);
  AttentionArgs args{
      .batch = step.batch(),
      .shape = shape,
      .q = qkv.col_range(0, q_width),
      .k = qkv.col_range(q_width, kv_width),
      .v = qkv.col_range(q_width + kv_width, kv_width),
      .q_norm = norm,
      .k_norm = norm,
      .rope = {.frequencies = c.floats(frequencies), .pairs = static_cast<int>(frequencies.size())},
      .scale = 1 / std::sqrt(static_cast<float>(shape.head_dim)),
      .out = c.random(rows, width)};
  c.time(cost, copies, [&](int copy) {
    args.cache = step.layout().paged(copy);
    c.backend().attention(args);
  });
}

void add_cases(Suite& suite) {
  struct Model {
    std::string name;
    AttentionShape shape;
  };
  struct Work {
    std::string name;
    Load load;
  };
  const std::vector<Model> models = {
      {"35B", {16, 2, 256, true}},     {"35B-fp8", {16, 2, 256, true, DType::kF8E4M3}},
      {"27B", {24, 4, 256, true}},     {"0.8B", {8, 2, 256, true}},
      {"32x128", {32, 8, 128, false}}, {"32x128-fp8", {32, 8, 128, false, DType::kF8E4M3}}};
  const std::vector<Work> works = {
      {"decode/1x1152", {.min_start = 1152, .max_start = 1152}},
      {"decode/1x16384", {.min_start = 16384, .max_start = 16384}},
      {"decode/1x131072", {.min_start = 131072, .max_start = 131072}},
      {"decode/32x640", {.seqs = 32, .min_start = 512, .max_start = 768}},
      {"decode/256x640", {.seqs = 256, .min_start = 512, .max_start = 768}},
      {"prompt/1x1024", {.prompt = true, .rows = 1024}},
      {"prompt/16x512", {.prompt = true, .seqs = 16, .rows = 512}},
      {"prompt/1x8192", {.prompt = true, .rows = 8192}},
      {"prompt/8192-after-100032",
       {.prompt = true, .rows = 8192, .min_start = 100032, .max_start = 100032}},
      {"prompt/200-after-100032",
       {.prompt = true, .rows = 200, .min_start = 100032, .max_start = 100032}},
      {"prompt/264-after-100032",
       {.prompt = true, .rows = 264, .min_start = 100032, .max_start = 100032}}};
  for (const Model& model : models) {
    for (const Work& work : works) {
      suite.add("attention/" + model.name + "/" + work.name,
                [&](Case& c) { time_attention(c, model.shape, work.load); });
    }
  }
}

const Family kFamily(add_cases);

}  // namespace
}  // namespace plait::bench
