// From the last layer with a compressor or with Engram upwards, attention leaves nothing but
// windows behind. So a prompt goes on there with only the rows that are within reach of something
// wanted.
#include "models/deepseek/model.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/format.h"
#include "models/deepseek/block.h"
#include "models/deepseek/dspark.h"
#include "models/deepseek/engram.h"
#include "models/drafters/drafters.h"
#include "models/narrowing.h"

namespace plait::deepseek {
namespace {

struct Layer {
  std::optional<int> engram;
  std::optional<Compressor> compressor;
  Block block;
};

// All that a pass holds for each of its rows, from one layer to the next.
struct Rows {
  Streams streams;
  Choices choices;
  Tensor taps;
};

std::string summarize_model(const DeepSeekConfig& config, const WeightTotals& totals,
                            uint64_t table_bytes) {
  std::string text = str("{} layers, {} of {} experts{}", config.layers.size(), config.counts.top_k,
                         config.counts.experts, summarize(totals));
  if (table_bytes > 0) text += str("; {} of Engram tables on the host", format_bytes(table_bytes));
  if (!config.precision.packs_caches) return text + "; caches and inputs not rounded";
  return text + "; FP8 windows, FP4 records" +
         (config.precision.rounds_inputs ? ", inputs rounded to FP8" : "");
}

// Of a prompt row, only the indexers that score every record take longer as the context grows.
int64_t attention_parity(const DeepSeekConfig& config, int64_t layer_weights) {
  int64_t per_token = 0;
  for (const DeepSeekLayer& layer : config.layers) {
    if (layer.indexes && !layer.takes_candidates)
      per_token += config.index_heads * kIndexWidth / layer.ratio;
  }
  return per_token == 0 ? 0 : std::max<int64_t>(1, layer_weights / per_token);
}

int last_source(const DeepSeekConfig& config) {
  int last = 0;
  for (int i = 0; i < std::ssize(config.layers); ++i) {
    if (config.layers[i].compresses || config.layers[i].engram) last = i;
  }
  return last;
}

// A stage of a pipeline reads no records or choices that another has made, and the last has the
// cut.
Range own_layers(const Parts& parts) {
  const std::vector<DeepSeekLayer>& layers = parts.config.layers;
  std::vector<int> starts;
  bool needs_records = false;
  bool needs_candidates = false;
  for (int i = static_cast<int>(layers.size()) - 1; i > 0; --i) {
    const DeepSeekLayer& layer = layers[i];
    if (layer.ratio > 0) needs_records = !layer.compresses;
    needs_candidates = layer.takes_candidates || (needs_candidates && !layer.makes_candidates);
    if (!needs_records && !needs_candidates && i <= last_source(parts.config))
      starts.insert(starts.begin(), i);
  }
  return parts.shard().layers(static_cast<int>(layers.size()), starts);
}

class DeepSeek : public Model {
 public:
  DeepSeek(const Parts& parts, const DrafterChoice& choice)
      : selected_(parts.config.selected),
        candidate_blocks_(parts.config.candidate_blocks),
        rounds_(parts.config.precision.rounds_inputs),
        own_(own_layers(parts)),
        cut_(last_source(parts.config)),
        engram_(parts, own_) {
    ModelBuilder& builder = parts.builder;
    const DeepSeekConfig& config = parts.config;
    const int hidden = parts.hidden();
    const int vocabulary = builder.config().vocabulary;
    const DType dtype = config.precision.activations;
    const WeightTotals& totals = builder.totals();
    if (choice.method == DraftMethod::kDSpark && config.dspark) taps_ = config.dspark->taps;
    load_layers(parts);
    const auto layer_weights = static_cast<int64_t>(totals.parameters_per_token);
    if (parts.shard().first_stage()) {
      embedding_ = parts.by_token("embed", hidden, {.share_read = 1.0 / vocabulary});
      norm_ = builder.norm("norm", hidden);
      head_ = parts.by_token("head", hidden);
    }
    builder.source().refuse_unused();
    info_ = {.architecture = std::string(builder.config().family.architecture),
             .summary = summarize_model(config, totals, engram_.table_bytes()),
             .layers = static_cast<int>(config.layers.size()),
             .experts = config.counts.experts,
             .hidden = hidden,
             .vocabulary = vocabulary,
             .max_positions = config.record_rope.max_positions,
             .weight_bytes = totals.bytes,
             .weight_bytes_per_token = totals.bytes_per_token,
             .attention_parity_tokens = attention_parity(config, layer_weights),
             .reach = (static_cast<int>(config.layers.size()) - cut_) * (config.window - 1) + 1,
             .activations = dtype,
             .formats = totals.formats,
             .shard = parts.shard(),
             .carried = {{hidden, dtype},
                         {static_cast<int>(taps_.size()) * hidden, dtype},
                         {kStreams * hidden, dtype},
                         {kMixWidth, DType::kF32}}};
    if (choice.method != DraftMethod::kNone && parts.shard().first_stage())
      load_drafter(parts, choice);
    builder.complete(info_);
    buffers_ = builder.take_buffers();
    state_layout_.emplace(builder.states());
  }

  const ModelInfo& info() const override { return info_; }
  const StateLayout& state_layout() const override { return *state_layout_; }
  const Drafter* drafter() const override { return drafter_.get(); }

  void forward(Backend& backend, const Batch& batch, Tensor x) const override {
    auto scope = backend.scratch().scope();
    run_stage(backend, batch, take_carried(scope, x));
  }

  void run_stage(Backend& backend, const Batch& batch,
                 std::span<const Tensor> carried) const override {
    const Pass pass{backend, batch, *state_layout_};
    const Tensor x = carried[0];
    auto scope = backend.scratch().scope();
    engram_.stage(pass);
    backend.begin_phase(kEnds);
    if (own_.first == 0) embedding_.embed(backend, batch, x);
    Rows rows = make_rows(backend, scope, carried);
    for (int i = own_.first; i < std::min(own_.end(), cut_); ++i) run_layer(pass, i, rows);
    if (!own_.holds(cut_)) {
      rows.streams.settle();
      return;
    }

    const Narrowing narrowing(batch, scope);
    if (!narrowing.needed()) {
      run_layer(pass, cut_, rows);
      return finish(pass, rows);
    }
    const Layer& cut = layer(cut_);
    backend.begin_layer(cut_);
    if (cut.engram) engram_.update(pass, *cut.engram, rows.streams.settle());
    if (cut.compressor) cut.compressor->forward(pass, rows.streams.peek(cut.block.to_attention));
    if (narrowing.batch().shape.rows == 0) return;

    const Pass narrow{backend, narrowing.batch(), *state_layout_};
    Rows fewer = make_rows(
        backend, scope, take_carried(scope, scope.take(narrow.batch.shape.rows, x.cols, x.dtype)));
    carry(backend, narrowing, rows, fewer);
    cut.block.forward(narrow, fewer.streams, enter(cut_, fewer), fewer.choices);
    finish(narrow, fewer);
    narrowing.scatter(backend, fewer.streams.result(), x);
    if (own_.first > 0) narrowing.scatter(backend, fewer.taps, rows.taps);
  }

  void end_pass(Backend& backend, const Batch& batch,
                std::span<const Tensor> carried) const override {
    if (taps_.empty()) return;
    backend.begin_part({StepPart::kDrafter, &batch});
    auto scope = backend.scratch().scope();
    const Narrowing narrowing(batch, scope);
    const int rows = narrowing.batch().shape.rows;
    if (!narrowing.needed()) {
      drafter_->observe({backend, batch, *state_layout_}, carried[0], carried[1]);
    } else if (rows > 0) {
      const Tensor taps = scope.take(rows, carried[1].cols, carried[1].dtype);
      narrowing.begin(backend);
      narrowing.gather(backend, carried[1], taps);
      drafter_->observe({backend, narrowing.batch(), *state_layout_}, carried[0].row_range(0, rows),
                        taps);
    }
    backend.begin_phase(kEnds);
  }

  void logits(Backend& backend, Tensor x, Tensor out) const override {
    run_head(backend, x, out, Logits::kAll);
  }

  void best_logits(Backend& backend, Tensor x, Tensor out) const override {
    run_head(backend, x, out, Logits::kBest);
  }

  void hidden_states(Backend& backend, Tensor x, Tensor out) const override {
    backend.mx_norm({x, norm_, out});
  }

 private:
  const Layer& layer(int index) const { return layers_[index - own_.first]; }

  void run_head(Backend& backend, Tensor x, Tensor out, Logits wanted) const {
    auto scope = backend.scratch().scope();
    const Tensor normed = scope.take(x.rows, x.cols, x.dtype);
    backend.mx_norm({x, norm_, normed});
    head_.logits(backend, normed, out, wanted);
  }

  void load_layers(const Parts& parts) {
    const DeepSeekConfig& config = parts.config;
    const float* for_windows = parts.builder.floats(config.window_frequencies);
    const float* for_records = parts.builder.floats(config.record_rope.frequencies);
    Records records;
    for (int index = own_.first; index < own_.end(); ++index) {
      const DeepSeekLayer& kind = config.layers[index];
      const std::string prefix = str("layers.{}.", index);
      std::optional<Compressor> compressor;
      if (kind.compresses)
        records = compressor.emplace(parts, prefix + "attn", kind.ratio, for_records).records();
      layers_.push_back({kind.engram, std::move(compressor),
                         Block(parts, prefix, kind, records,
                               kind.ratio > 0 ? for_records : for_windows, config.counts)});
    }
  }

  void load_drafter(const Parts& parts, const DrafterChoice& choice) {
    ModelBuilder own(parts.builder, parts.builder.config(), parts.builder.source());
    const std::optional<DSparkConfig>& dspark = parts.config.dspark;
    drafter_ = choice.method == DraftMethod::kDSpark && dspark
                   ? make_dspark({own, parts.config, parts.drafts}, *dspark, embedding_, head_)
                   : make_ngram(choice);
    add_drafter(choice, own.totals().bytes, info_);
  }

  std::array<Tensor, 4> take_carried(Scratch::Scope& scope, Tensor x) const {
    std::array<Tensor, 4> carried{x};
    for (size_t i = 1; i < carried.size(); ++i)
      carried.at(i) = scope.take(x.rows, info_.carried[i].cols, info_.carried[i].dtype);
    return carried;
  }

  Rows make_rows(Backend& backend, Scratch::Scope& scope, std::span<const Tensor> carried) const {
    const Tensor x = carried[0];
    return {Streams(backend, scope, x, rounds_, carried.subspan(kReturnedTensors), own_.first > 0),
            {scope.take(x.rows, selected_, DType::kI32),
             scope.take(x.rows, candidate_blocks_, DType::kI32)},
            carried[1]};
  }

  void carry(Backend& backend, const Narrowing& narrowing, Rows& from, Rows& to) const {
    to.streams.continue_from(from.streams);
    const auto sources = from.streams.kept();
    const auto targets = to.streams.kept();
    backend.begin_phase(kMixing);
    narrowing.begin(backend);
    for (size_t i = 0; i < sources.size(); ++i) narrowing.gather(backend, sources[i], targets[i]);
    if (!taps_.empty() && taps_.front() < cut_) narrowing.gather(backend, from.taps, to.taps);
    if (layer(cut_).compressor) return;  // Its indexer chooses anew.
    narrowing.gather(backend, from.choices.selection, to.choices.selection);
    narrowing.gather(backend, from.choices.candidates, to.choices.candidates);
  }

  Input enter(int index, Rows& rows) const {
    const auto tap = static_cast<int>(std::ranges::find(taps_, index) - taps_.begin());
    const bool tapped = tap < std::ssize(taps_);
    return rows.streams.enter(
        layer(index).block.to_attention,
        tapped ? rows.taps.col_range(tap * info_.hidden, info_.hidden) : Tensor());
  }

  void run_layer(const Pass& pass, int index, Rows& rows) const {
    const auto& [engram, compressor, block] = layer(index);
    pass.backend.begin_layer(index);
    if (engram) engram_.update(pass, *engram, rows.streams.settle());
    const Input x = enter(index, rows);
    if (compressor) compressor->forward(pass, x.exact);
    block.forward(pass, rows.streams, x, rows.choices);
  }

  // All that comes after the layer of the cut.
  void finish(const Pass& pass, Rows& rows) const {
    for (int index = cut_ + 1; index < own_.end(); ++index) run_layer(pass, index, rows);
    rows.streams.leave();
    pass.backend.begin_part({StepPart::kDrafter});
    if (drafter_) drafter_->observe(pass, rows.streams.result(), rows.taps);
    pass.backend.begin_phase(kEnds);
  }

  int selected_;
  int candidate_blocks_;
  bool rounds_;
  Range own_;
  int cut_;
  Engram engram_;
  std::vector<Layer> layers_;
  std::vector<int> taps_;
  TokenTable embedding_;
  Norm norm_;
  TokenTable head_;
  std::unique_ptr<Drafter> drafter_;
  ModelInfo info_;
  std::optional<StateLayout> state_layout_;
  std::vector<Buffer> buffers_;
};

}  // namespace

std::unique_ptr<Model> build_model(ModelBuilder& builder, const DrafterChoice& drafter) {
  const std::optional<DeepSeekConfig>& config = builder.config().deepseek;
  PLAIT_CHECK(config.has_value());
  return std::make_unique<DeepSeek>(Parts{builder, *config, drafter.drafts}, drafter);
}

}  // namespace plait::deepseek
