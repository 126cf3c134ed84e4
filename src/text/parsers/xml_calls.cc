// Qwen's calls, whose values are raw text. One newline on each side of a value is markup.
#include <array>
#include <utility>

#include "text/parsers/parameter_type.h"
#include "text/parsers/tool_calls.h"

namespace plait {
namespace {

template <size_t kCount>
using PatternList = std::array<std::string_view, kCount>;

constexpr size_t kMaxNameBytes = 256;
constexpr std::string_view kParameterEnd = "</parameter>";

// Models sometimes leave out the outer tag.
constexpr PatternList<2> kOpenings{" <tool_call> <function=", " <function="};
constexpr PatternList<3> kInsideCall{" <parameter=", " </function>", " </tool_call>"};
// A value may mention these tags, so each counts only with what must follow it.
constexpr PatternList<7> kValueEndings{
    "\n</parameter> <parameter=", "\n</parameter> </function>", "\n</parameter> </tool_call>",
    "</parameter> <parameter=",   "</parameter> </function>",   "</parameter> </tool_call>",
    "\n</function> </tool_call>"};
constexpr PatternList<2> kTrailers{" </tool_call>", " </think>"};

class XmlCallParser final : public ToolCallParser {
 public:
  explicit XmlCallParser(std::shared_ptr<const Json> tools) : ToolCallParser(std::move(tools)) {}

  void finish(std::vector<Part>& parts) override {
    if (state_ == State::kValue) {
      if (held_.find(kParameterEnd) == std::string::npos) value_ += held_;
      append(parts, Part::kArguments, (type_.is_plain_text() ? "" : "\"") + escape_json(value_));
    }
    if (state_ == State::kText && trailers_.empty()) release(held_.size(), Part::kContent, parts);
    held_.clear();
  }

 private:
  enum class State : uint8_t { kText, kInsideCall, kBeforeValue, kValue };

  bool step(std::vector<Part>& parts) override {
    switch (state_) {
      case State::kText:
        return find_call(parts);
      case State::kInsideCall:
        return find_parameter(parts);
      case State::kBeforeValue:
        if (held_.front() == '\n') held_.erase(0, 1);
        state_ = State::kValue;
        return true;
      case State::kValue:
        break;
    }
    return read_value(parts);
  }

  struct Name {
    Markup::Kind kind;
    std::string text;
  };

  // From `begin` of the held text to the next '>'.
  Name name_at(size_t begin) const {
    const std::string_view text = std::string_view(held_).substr(begin, kMaxNameBytes);
    const size_t end = text.find_first_of(">\n");
    if (end == std::string_view::npos)
      return {text.size() < kMaxNameBytes ? Markup::kPossible : Markup::kAbsent};
    return {end > 0 && text[end] == '>' ? Markup::kFound : Markup::kAbsent,
            std::string(text.substr(0, end))};
  }

  bool find_call(std::vector<Part>& parts) {
    const Markup opening = find_markup(held_, kOpenings);
    release(opening.begin, Part::kContent, parts);
    if (opening.kind != Markup::kFound) return false;
    const size_t length = opening.end - opening.begin;
    const Name name = name_at(length);
    if (name.kind == Markup::kPossible) return false;
    function_ = find_tool(name.text);
    if (name.kind == Markup::kAbsent || (opening.pattern == 1 && function_ == nullptr)) {
      release(length, Part::kContent, parts);
      return true;
    }
    begin_call(name.text, parts);
    append(parts, Part::kArguments, "{");
    held_.erase(0, length + name.text.size() + 1);
    separator_ = "";
    state_ = State::kInsideCall;
    return true;
  }

  bool find_parameter(std::vector<Part>& parts) {
    const Markup tag = match_markup(held_, kInsideCall);
    if (tag.kind == Markup::kFound && tag.pattern > 0) {
      append(parts, Part::kArguments, "}");
      held_.erase(0, tag.end);
      ++ended_;
      trailers_ = kTrailers;
      state_ = State::kText;
      return true;
    }
    const Name name = tag.kind == Markup::kFound ? name_at(tag.end) : Name{tag.kind};
    if (name.kind == Markup::kPossible) return false;
    if (name.kind == Markup::kAbsent) {  // The call stays open, and the rest is content.
      state_ = State::kText;
      return true;
    }
    type_ = function_ != nullptr ? ParameterType(*function_, name.text) : ParameterType();
    append(parts, Part::kArguments, std::exchange(separator_, ", "));
    append(parts, Part::kArguments,
           '"' + escape_json(name.text) + (type_.is_plain_text() ? "\": \"" : "\": "));
    held_.erase(0, tag.end + name.text.size() + 1);
    state_ = State::kBeforeValue;
    return true;
  }

  bool read_value(std::vector<Part>& parts) {
    const Markup ending = find_markup(held_, kValueEndings);
    value_.append(held_, 0, ending.begin);
    held_.erase(0, ending.begin);
    if (type_.is_plain_text())
      append(parts, Part::kArguments, escape_json(std::exchange(value_, {})));
    if (ending.kind != Markup::kFound) return false;
    append(parts, Part::kArguments,
           type_.is_plain_text() ? "\"" : type_.to_json(std::exchange(value_, {})));
    if (ending.pattern + 1 < kValueEndings.size()) held_.erase(0, held_.find('>') + 1);
    state_ = State::kInsideCall;
    return true;
  }

  State state_ = State::kText;
  const Json* function_ = nullptr;
  std::string_view separator_;
  ParameterType type_;
  std::string value_;  // Kept until its end, unless it is plain text.
};

}  // namespace

std::unique_ptr<ToolCallParser> make_xml_call_parser(std::shared_ptr<const Json> tools) {
  return std::make_unique<XmlCallParser>(std::move(tools));
}

}  // namespace plait
