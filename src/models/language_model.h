// A decoder and its drafter, as one Model.
#pragma once

#include <memory>

#include "models/builder.h"
#include "models/drafters/choice.h"
#include "models/model.h"

namespace plait {

std::unique_ptr<Model> build_model(ModelBuilder& builder, const DrafterChoice& drafter);

}  // namespace plait
