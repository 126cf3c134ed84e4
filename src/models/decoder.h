// The pre-norm decoder that every supported family is: an embedding, layers and a head.
#pragma once

#include <memory>

#include "models/builder.h"
#include "models/model.h"

namespace plait {

std::unique_ptr<Model> build_decoder(ModelBuilder& builder);

}  // namespace plait
