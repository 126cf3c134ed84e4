// Parts a model's reasoning from its answer, with the same result however the text is split.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/parsers/formats.h"

namespace plait {

enum class ReasoningStart : uint8_t { kNever, kIfOpened, kAtOnce };

// For output that follows this prompt.
ReasoningStart reasoning_start(ReasoningFormat format, std::string_view prompt);

// The markers, and the white space around them, belong to neither part.
class ReasoningSplitter {
 public:
  struct Parts {
    std::string reasoning;
    std::string answer;
  };

  // A call in the format `ending_calls` ends reasoning as the marker does, and starts the answer.
  explicit ReasoningSplitter(ReasoningStart start = ReasoningStart::kNever,
                             ToolFormat ending_calls = ToolFormat::kNone);

  Parts push(std::string_view text);
  // What was held back.
  Parts finish();

  bool inside() const { return inside_; }
  // Reasoning has not begun, and still may.
  bool undecided() const { return state_ == State::kOpening && !inside_; }
  // Text that may turn out to be markup.
  std::string_view held() const { return held_; }

 private:
  enum class State : uint8_t { kOpening, kBeforeReasoning, kReasoning, kBeforeAnswer, kAnswer };

  bool step(Parts& parts);

  State state_;
  bool inside_;
  std::vector<std::string_view> endings_;
  std::string held_;
};

}  // namespace plait
