#include "text/tokenizer/added_tokens.h"

#include <algorithm>
#include <span>
#include <utility>

#include "text/utf8.h"

namespace plait::tokenizer {

AddedTokenMatcher::AddedTokenMatcher(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.content.empty(); });
  std::ranges::sort(tokens_, {}, &AddedToken::content);
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<uint8_t>(token.content[0]));
}

// A sorted list is a trie: each byte narrows the range, and a token that ends there comes first.
const AddedToken* AddedTokenMatcher::longest_prefix(std::string_view text) const {
  const AddedToken* longest = nullptr;
  std::span<const AddedToken> candidates = tokens_;
  for (size_t depth = 0; depth < text.size() && !candidates.empty(); ++depth) {
    const auto byte_at_depth = [depth](const AddedToken& token) {
      return depth < token.content.size() ? int{static_cast<uint8_t>(token.content[depth])} : -1;
    };
    const int byte = static_cast<uint8_t>(text[depth]);
    candidates = std::ranges::equal_range(candidates, byte, {}, byte_at_depth);
    if (!candidates.empty() && candidates[0].content.size() == depth + 1)
      longest = candidates.data();
  }
  return longest;
}

void AddedTokenMatcher::split(std::string_view text, std::vector<int32_t>& ids,
                              const std::function<void(std::string_view)>& on_text) const {
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token =
        first_bytes_[static_cast<uint8_t>(text[at])] ? longest_prefix(text.substr(at)) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    std::string_view before = text.substr(done, at - done);
    if (token->lstrip) before = utf8::trim_right(before, utf8::is_white_space);
    if (!before.empty()) on_text(before);
    ids.push_back(token->id);
    std::string_view after = text.substr(at + token->content.size());
    if (token->rstrip) after = utf8::trim_left(after, utf8::is_white_space);
    done = at = text.size() - after.size();
  }
  if (done < text.size()) on_text(text.substr(done));
}

}  // namespace plait::tokenizer
