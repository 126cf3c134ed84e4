// The Gated DeltaNet mixer, with its conv and gated norm.
#include <cmath>
#include <string>
#include <vector>

#include "harness.h"
#include "step.h"

namespace plait::bench {
namespace {

void time_gated_delta(Case& c, const GatedDeltaShape& shape, const Load& load) {
  const int rows = load.seqs * load.rows;
  const int channels = shape.channels();
  const int width = shape.value_heads * shape.value_dim;
  const double matrix_elements = 1.0 * width * shape.key_dim;
  // A prompt writes its matrices once. Generation reads them, and need not write them every time.
  const Cost cost{.bytes = load.seqs * matrix_elements * size_of(shape.state_dtype) +
                           2.0 * rows * (channels + 2 * width),
                  .flops = 6.0 * rows * matrix_elements};

  const int copies = Case::cold_copies(cost.bytes);
  std::vector<StateDecl> decls;
  for (int copy = 0; copy < copies; ++copy) {
    decls.insert(decls.end(), {shape.conv_window(), shape.matrices()});
  }
  const Step step(c, decls, load);
  const Tensor projected = c.random(rows, channels + width + 2 * shape.value_heads);
  GatedDeltaArgs args{
      .batch = step.batch(),
      .shape = shape,
      .qkv = projected.col_range(0, channels),
      .z = projected.col_range(channels, width),
      .b = projected.col_range(channels + width, shape.value_heads),
      .a = projected.col_range(channels + width + shape.value_heads, shape.value_heads),
      .conv_weight = c.random(channels, kConvTaps, DType::kF32).row<float>(),
      .a_log = c.floats(std::vector<float>(shape.value_heads, std::log(0.1F))),
      .dt_bias = c.floats(std::vector<float>(shape.value_heads, -1)),
      .norm = {.weight = c.floats(std::vector<float>(shape.value_dim, 1)), .epsilon = 1e-6F},
      .out = c.random(rows, width)};
  c.time(cost, copies, [&](int copy) {
    args.conv_window = step.layout().fixed(2 * copy);
    args.matrices = step.layout().fixed(2 * copy + 1);
    c.backend().gated_delta(args);
  });
}

void add_cases(Suite& suite) {
  struct Model {
    std::string name;
    GatedDeltaShape shape;
  };
  struct Work {
    std::string name;
    Load load;
  };
  const std::vector<Model> models = {{"35B", {16, 32, 128, 128}},
                                     {"35B-f16", {16, 32, 128, 128, DType::kF16}},
                                     {"27B", {16, 48, 128, 128}},
                                     {"0.8B", {16, 16, 128, 128}}};
  // One position in eight writes the matrices, and the others log their update.
  const std::vector<Work> works = {
      {"decode/1-logging", {.min_start = 1028, .max_start = 1028}},
      {"decode/1-writing", {.min_start = 1031, .max_start = 1031}},
      {"decode/32", {.seqs = 32, .min_start = 512, .max_start = 543}},
      {"decode/256", {.seqs = 256, .min_start = 512, .max_start = 767}},
      {"replay/1x256", {.rows = 256, .min_start = 1024, .max_start = 1024}},
      {"prompt/1x1024", {.prompt = true, .rows = 1024}},
      {"prompt/16x512", {.prompt = true, .seqs = 16, .rows = 512}},
      {"prompt/1x8192", {.prompt = true, .rows = 8192}}};
  for (const Model& model : models) {
    for (const Work& work : works) {
      suite.add("gated_delta/" + model.name + "/" + work.name,
                [&](Case& c) { time_gated_delta(c, model.shape, work.load); });
    }
  }
}

const Family kFamily(add_cases);

}  // namespace
}  // namespace plait::bench
