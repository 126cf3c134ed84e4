// A language model, as the runner sees it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "models/drafter.h"
#include "parallel/shard.h"

namespace plait {

struct RowFormat {
  int cols = 0;
  DType dtype = DType::kBF16;
};

// Of ModelInfo::carried, so many come back from the last stage to the first: x, and the taps.
inline constexpr int kReturnedTensors = 2;

// Weights are those of one rank.
struct ModelInfo {
  std::string architecture;
  std::string summary;  // For people: layers of each kind, parameters and weight formats.
  int layers = 0;       // On all ranks, like the next.
  int experts = 0;      // Routed, in a layer that has any.
  int hidden = 0;
  int vocabulary = 0;
  int max_positions = 0;
  uint64_t weight_bytes = 0;
  // What one token's forward pass and head read, with only its own experts.
  uint64_t weight_bytes_per_token = 0;
  // The context at which a prompt row's attention takes as much arithmetic as its weights do.
  int64_t attention_parity_tokens = 0;
  // If not 0, the upper layers keep only windows. Their state after n tokens, and the output of the
  // last of those, then need only rows from n - reach on. See Batch::reached.
  int reach = 0;
  DType activations = DType::kBF16;
  std::vector<MatrixShape> formats;  // One matrix for each format and input rule.
  bool has_head = true;              // Embedding models are often saved without one.
  // A reranker's tokens for no and for yes. Its score is the probability of the second.
  std::vector<std::string> classifier_tokens;
  int most_drafts = 0;          // That its state has room for. 0 without a drafter.
  std::string drafter_summary;  // For people.
  Shard shard;
  std::vector<RowFormat> carried;  // What one stage of a pipeline hands to the next, for each row.
};

// Holds weights on one device. Its passes take any Backend over that device, a wrapping one too.
class Model {
 public:
  virtual ~Model() = default;

  virtual const ModelInfo& info() const = 0;
  virtual const StateLayout& state_layout() const = 0;

  // Embeds the batch's tokens into x, [rows, hidden] of activations, and runs every layer on it in
  // place. Its drafter observes the pass.
  virtual void forward(Backend& backend, const Batch& batch, Tensor x) const = 0;
  // The final norm and the head, from any rows of x to F32 [rows, vocabulary].
  virtual void logits(Backend& backend, Tensor x, Tensor out) const = 0;
  // The same, for draws among the best tokens alone (ops/best_logits.h). Others may get −∞.
  virtual void best_logits(Backend& backend, Tensor x, Tensor out) const {
    logits(backend, x, out);
  }
  // The final norm alone, to BF16 [rows, hidden].
  virtual void hidden_states(Backend& backend, Tensor x, Tensor out) const = 0;

  // In a pipeline these two take the place of `forward`, and only the first stage has the
  // embedding, the head and the drafter. Each stage runs its layers on what is carried, in place;
  // then the first gets the result back, and its drafter observes that.
  virtual void run_stage(Backend& /*backend*/, const Batch& /*batch*/,
                         std::span<const Tensor> /*carried*/) const {}
  virtual void end_pass(Backend& /*backend*/, const Batch& /*batch*/,
                        std::span<const Tensor> /*carried*/) const {}

  // Null without speculation.
  virtual const Drafter* drafter() const { return nullptr; }
};

}  // namespace plait
