// Finds added tokens, such as <|im_end|>, in a text.
#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "text/tokenizer/spec.h"

namespace plait::tokenizer {

class AddedTokenMatcher {
 public:
  AddedTokenMatcher() = default;
  explicit AddedTokenMatcher(std::vector<AddedToken> tokens);

  // Appends the id of each token found, leftmost and then longest first. The text between tokens
  // goes to `on_text`, in its turn.
  void split(std::string_view text, std::vector<int32_t>& ids,
             const std::function<void(std::string_view)>& on_text) const;

 private:
  const AddedToken* longest_prefix(std::string_view text) const;

  std::vector<AddedToken> tokens_;  // Sorted by content.
  std::bitset<256> first_bytes_;
};

}  // namespace plait::tokenizer
