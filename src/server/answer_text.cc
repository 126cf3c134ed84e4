#include "server/answer_text.h"

#include <utility>

namespace plait {

AnswerText::AnswerText(StreamDecoder decoder, StopMatcher stops, const Parsing& parsing)
    : decoder_(std::move(decoder)),
      splitter_(parsing.reasoning, parsing.ending_calls),
      stops_(std::move(stops)),
      calls_(ToolCallParser::make(parsing.tool_format, parsing.tools)),
      hides_reasoning_(parsing.hides_reasoning) {}

const std::string* AnswerText::push(int32_t token, bool may_stop, std::vector<Part>& parts) {
  const bool was_inside = splitter_.inside();
  take(splitter_.push(decoder_.push(token)), may_stop, parts);
  if (was_inside && splitter_.inside()) ++reasoning_tokens_;
  return stop_;
}

const std::string* AnswerText::finish(std::vector<Part>& parts) {
  take(splitter_.push(decoder_.finish()), true, parts);
  take(splitter_.finish(), true, parts);
  std::string rest;
  stops_.flush(rest);
  calls_->push(rest, parts);
  calls_->finish(parts);
  return stop_;
}

void AnswerText::take(const ReasoningSplitter::Parts& text, bool may_stop,
                      std::vector<Part>& parts) {
  if (stop_ != nullptr) return;
  if (!hides_reasoning_) append(parts, Part::kReasoning, text.reasoning);
  std::string kept;
  if (may_stop) stop_ = stops_.push(text.answer, kept);
  calls_->push(may_stop ? kept : text.answer, parts);
}

}  // namespace plait
