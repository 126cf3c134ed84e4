#include "text/parsers/reasoning.h"

#include <array>
#include <utility>

namespace plait {

ReasoningStart reasoning_start(ReasoningFormat format, std::string_view prompt) {
  prompt = trim_spaces(prompt);
  if (format == ReasoningFormat::kNone || prompt.ends_with(kThinkClose))
    return ReasoningStart::kNever;
  return format == ReasoningFormat::kDeepSeekR1 || prompt.ends_with(kThinkOpen)
             ? ReasoningStart::kAtOnce
             : ReasoningStart::kIfOpened;
}

ReasoningSplitter::ReasoningSplitter(ReasoningStart start, ToolFormat ending_calls)
    : state_(start == ReasoningStart::kNever ? State::kAnswer : State::kOpening),
      inside_(start == ReasoningStart::kAtOnce),
      endings_{" </think>"} {
  for (const std::string_view opening : call_openings(ending_calls)) endings_.push_back(opening);
}

ReasoningSplitter::Parts ReasoningSplitter::push(std::string_view text) {
  Parts parts;
  held_ += text;
  while (!held_.empty() && step(parts)) {
  }
  return parts;
}

// False when it needs more text.
bool ReasoningSplitter::step(Parts& parts) {
  switch (state_) {
    case State::kOpening: {
      const Markup opening = match_markup(held_, std::array<std::string_view, 1>{" <think>"});
      if (opening.kind == Markup::kPossible) return false;
      if (opening.kind == Markup::kFound) held_.erase(0, opening.end);
      inside_ = inside_ || opening.kind == Markup::kFound;
      state_ = inside_ ? State::kBeforeReasoning : State::kAnswer;
      return true;
    }
    case State::kBeforeReasoning:
    case State::kBeforeAnswer:
      // Spaces may be an answer's indentation.
      held_.erase(0, held_.find_first_not_of("\r\n"));
      if (!held_.empty()) state_ = inside_ ? State::kReasoning : State::kAnswer;
      return true;
    case State::kReasoning: {
      const Markup ending = find_markup(held_, endings_);
      parts.reasoning.append(held_, 0, ending.begin);
      const bool ends = ending.kind == Markup::kFound;
      held_.erase(0, ends && ending.pattern == 0 ? ending.end : ending.begin);
      if (ends) state_ = State::kBeforeAnswer;
      inside_ = !ends;
      return ends;
    }
    case State::kAnswer:
      break;
  }
  parts.answer += std::exchange(held_, {});
  return false;
}

ReasoningSplitter::Parts ReasoningSplitter::finish() {
  Parts parts;
  (inside_ ? parts.reasoning : parts.answer) = std::exchange(held_, {});
  return parts;
}

}  // namespace plait
