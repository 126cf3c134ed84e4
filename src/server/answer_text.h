// One answer's way from tokens to parts: decoding, reasoning, stop strings, then tool calls.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "server/stop_matcher.h"
#include "text/parsers/reasoning.h"
#include "text/parsers/tool_calls.h"
#include "text/tokenizer/stream_decoder.h"

namespace plait {

// By default all text is content.
struct Parsing {
  ReasoningStart reasoning = ReasoningStart::kNever;
  bool hides_reasoning = false;
  ToolFormat tool_format = ToolFormat::kNone;
  ToolFormat ending_calls = ToolFormat::kNone;  // See ReasoningSplitter.
  std::shared_ptr<const Json> tools;
  bool single_call = false;
};

class AnswerText {
 public:
  AnswerText(StreamDecoder decoder, StopMatcher stops, const Parsing& parsing);

  // Each returns the stop string that ended the answer, if one did. Call finish in any case.
  const std::string* push(int32_t token, bool may_stop, std::vector<Part>& parts);
  const std::string* finish(std::vector<Part>& parts);

  int reasoning_tokens() const { return reasoning_tokens_; }
  // It has calls, and every one is whole.
  bool has_called() const {
    return calls_->calls_begun() > 0 && calls_->calls_ended() == calls_->calls_begun();
  }

 private:
  void take(const ReasoningSplitter::Parts& text, bool may_stop, std::vector<Part>& parts);

  StreamDecoder decoder_;
  ReasoningSplitter splitter_;
  StopMatcher stops_;
  std::unique_ptr<ToolCallParser> calls_;
  bool hides_reasoning_;
  const std::string* stop_ = nullptr;
  int reasoning_tokens_ = 0;
};

}  // namespace plait
