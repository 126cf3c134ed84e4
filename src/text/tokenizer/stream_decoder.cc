#include "text/tokenizer/stream_decoder.h"

#include <utility>

#include "text/utf8.h"

namespace plait {

StreamDecoder::StreamDecoder(Tokenizer tokenizer, bool skip_special_tokens)
    : tokenizer_(std::move(tokenizer)), skip_special_tokens_(skip_special_tokens) {}

std::string StreamDecoder::push(int32_t id) {
  std::string text;
  if (skip_special_tokens_ && tokenizer_.is_special(id)) return text;
  pending_ += tokenizer_.token_bytes(id);
  const size_t cut_bytes = utf8::append_repaired(text, pending_).size();
  pending_.erase(0, pending_.size() - cut_bytes);
  return text;
}

std::string StreamDecoder::finish() {
  return std::string(std::exchange(pending_, {}).empty() ? "" : utf8::kReplacement);
}

}  // namespace plait
