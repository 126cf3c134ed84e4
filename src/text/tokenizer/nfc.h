// Unicode normalisation form C, as the `tokenizers` library computes it.
#pragma once

#include <string>
#include <string_view>

namespace plait::tokenizer {

// `text` must be valid UTF-8.
std::string to_nfc(std::string_view text);

}  // namespace plait::tokenizer
