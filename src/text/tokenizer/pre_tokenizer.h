// Cuts text into the words that BPE then encodes one by one.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "text/tokenizer/spec.h"

namespace plait::tokenizer {

class PreTokenizer {
 public:
  using WordCallback = std::function<void(std::string_view)>;

  // Throws Error for a pattern that does not compile.
  explicit PreTokenizer(const std::vector<SplitStep>& steps);
  PreTokenizer(const PreTokenizer&) = delete;
  PreTokenizer& operator=(const PreTokenizer&) = delete;
  ~PreTokenizer();

  // `text` must be valid UTF-8. No word is empty.
  void split(std::string_view text, const WordCallback& on_word) const;

 private:
  struct Step;
  class Pass;

  std::vector<Step> steps_;
};

}  // namespace plait::tokenizer
