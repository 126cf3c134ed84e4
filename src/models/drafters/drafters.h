// The drafters of each method.
#pragma once

#include <memory>

#include "models/decoder.h"
#include "models/drafter.h"
#include "models/drafters/choice.h"
#include "models/model.h"

namespace plait {

// `builder` has built `target`, which must outlive the result. Sets `bytes` to those of its
// weights.
std::unique_ptr<Drafter> build_drafter(ModelBuilder& builder, const Decoder& target,
                                       const DrafterChoice& choice, uint64_t& bytes);

// Tells a model's info of its drafter, whose weights take `bytes`.
void add_drafter(const DrafterChoice& choice, uint64_t bytes, ModelInfo& info);

std::unique_ptr<Drafter> make_ngram(const DrafterChoice& choice);

struct DrafterParts {
  const Decoder& target;
  ModelBuilder& beside;  // Over the target's files.
  ModelBuilder& own;     // Over the drafter's, which for MTP are the same.
  const DrafterChoice& choice;
};

std::unique_ptr<Drafter> make_mtp(const DrafterParts& parts);
std::unique_ptr<Drafter> make_eagle3(const DrafterParts& parts);
std::unique_ptr<Drafter> make_dflash(const DrafterParts& parts);

}  // namespace plait
