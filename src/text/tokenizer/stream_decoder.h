// Turns generated tokens into text as they arrive, never splitting a character.
#pragma once

#include <cstdint>
#include <string>

#include "text/tokenizer/tokenizer.h"

namespace plait {

// Everything that push and finish return, joined, equals Tokenizer::decode of the same ids.
class StreamDecoder {
 public:
  StreamDecoder(Tokenizer tokenizer, bool skip_special_tokens);

  // The text that this token completes: valid UTF-8, perhaps empty.
  std::string push(int32_t id);

  // U+FFFD if the stream ends inside a character, else nothing.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  bool skip_special_tokens_;
  std::string pending_;  // The start of a character: at most three bytes.
};

}  // namespace plait
