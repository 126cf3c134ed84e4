// The two drafters that have no layers of their own kind, and the choice among all.
#include "models/drafters/drafters.h"

#include "base/format.h"
#include "models/drafters/draft_pass.h"

namespace plait {
namespace {

class Ngram : public Drafter {
 public:
  Ngram(int least, int most) : least_(least), most_(most) {}

  void draft(const Pass& pass) const override { pass.backend.look_up({pass.batch, least_, most_}); }

 private:
  int least_;
  int most_;
};

// A smaller model, which follows every row that the target runs.
class DraftModel : public Drafter {
 public:
  explicit DraftModel(ModelBuilder& builder)
      : decoder_(builder, Decoder::Role::kDrafter),
        hidden_(builder.config().hidden),
        vocabulary_(builder.config().vocabulary) {}

  void draft(const Pass& step) const override {
    for (int offset = 0; offset < step.batch.shape.depth; ++offset) {
      DraftPass pass(step, {.offset = offset});
      const Tensor x = pass.take(hidden_);
      const Tensor logits = pass.take(vocabulary_, DType::kF32);
      decoder_.forward(pass, x);
      decoder_.logits(step.backend, x, logits, Logits::kBest);
      pass.draw(logits);
    }
  }

  void observe(const Pass& pass, Tensor x, Tensor /*taps*/) const override {
    auto scope = pass.backend.scratch().scope();
    decoder_.forward(pass, scope.take(x.rows, hidden_));
  }

 private:
  Decoder decoder_;
  int hidden_;
  int vocabulary_;
};

std::unique_ptr<Drafter> make_drafter(const DrafterParts& parts) {
  switch (parts.choice.method) {
    case DraftMethod::kMtp:
      return make_mtp(parts);
    case DraftMethod::kEagle3:
      return make_eagle3(parts);
    case DraftMethod::kDFlash:
      return make_dflash(parts);
    case DraftMethod::kDraftModel:
      return std::make_unique<DraftModel>(parts.own);
    default:
      return make_ngram(parts.choice);
  }
}

}  // namespace

std::unique_ptr<Drafter> make_ngram(const DrafterChoice& choice) {
  return std::make_unique<Ngram>(choice.least_match, choice.most_match);
}

void add_drafter(const DrafterChoice& choice, uint64_t bytes, ModelInfo& info) {
  info.weight_bytes += bytes;
  info.most_drafts = choice.drafts;
  info.drafter_summary = str("{}, up to {} drafts a step, {} of weights", name_of(choice.method),
                             choice.drafts, format_bytes(bytes));
}

std::unique_ptr<Drafter> build_drafter(ModelBuilder& builder, const Decoder& target,
                                       const DrafterChoice& choice, uint64_t& bytes) {
  ModelBuilder beside(builder, builder.config(), builder.source());
  ModelBuilder own(builder, choice.source ? choice.config.model : builder.config(),
                   choice.source ? *choice.source : builder.source());
  std::unique_ptr<Drafter> drafter = make_drafter({target, beside, own, choice});
  own.source().refuse_unused();
  bytes = beside.totals().bytes + own.totals().bytes;
  return drafter;
}

}  // namespace plait
