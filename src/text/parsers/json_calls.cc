// Calls that are JSON objects: between tags for Hermes, and bare for Llama.
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "text/parsers/tool_calls.h"

namespace plait {
namespace {

template <size_t kCount>
using PatternList = std::array<std::string_view, kCount>;

constexpr PatternList<2> kBareOpenings{R"( { "name")", R"( { "type")"};
constexpr PatternList<1> kBeforeName{R"({ "name" : ")"};
constexpr PatternList<2> kAfterName{R"(" , "arguments" : {)", R"(" , "parameters" : {)"};
constexpr PatternList<4> kTrailers{" }", " </tool_call>", " </think>", " ;"};

// Finds the end of a JSON object that arrives in pieces.
class ObjectScanner {
 public:
  bool closed() const { return begun_ && depth_ == 0; }

  // How much of the text belongs to the object.
  size_t scan(std::string_view text) {
    size_t at = 0;
    for (; at < text.size() && !closed(); ++at) {
      const char c = text[at];
      begun_ = true;
      if (c == '"' && !escaped_) in_string_ = !in_string_;
      escaped_ = in_string_ && c == '\\' && !escaped_;
      if (!in_string_ && (c == '{' || c == '}')) depth_ += c == '{' ? 1 : -1;
    }
    return at;
  }

 private:
  int depth_ = 0;
  bool begun_ = false;
  bool in_string_ = false;
  bool escaped_ = false;
};

class JsonCallParser final : public ToolCallParser {
 public:
  JsonCallParser(ToolFormat format, std::shared_ptr<const Json> tools)
      : ToolCallParser(std::move(tools)), bare_(format == ToolFormat::kLlamaJson) {}

 private:
  enum class State : uint8_t { kText, kHeader, kArguments, kWhole, kNoMoreCalls };

  bool step(std::vector<Part>& parts) override {
    switch (state_) {
      case State::kText:
        return find_call(parts);
      case State::kHeader:
        return read_header(parts);
      case State::kArguments:
        release(scanner_.scan(held_), Part::kArguments, parts);
        if (scanner_.closed()) end_call();
        return true;
      case State::kWhole:
        return read_whole(parts);
      case State::kNoMoreCalls:
        break;
    }
    release(held_.size(), Part::kContent, parts);
    return false;
  }

  bool find_call(std::vector<Part>& parts) {
    const Markup opening = bare_ ? match_markup(held_, kBareOpenings)
                                 : find_markup(held_, call_openings(ToolFormat::kHermes));
    release(opening.begin, Part::kContent, parts);
    if (bare_ && opening.kind == Markup::kAbsent) state_ = State::kNoMoreCalls;
    if (opening.kind != Markup::kFound) return false;
    scanned_ = object_ = held_.find('{');
    scanner_ = {};
    state_ = State::kHeader;
    return true;
  }

  // Arguments can be passed on as they come only if the name is before them.
  bool read_header(std::vector<Part>& parts) {
    const std::string_view text = std::string_view(held_).substr(object_);
    const Markup before = match_markup(text, kBeforeName);
    if (before.kind == Markup::kPossible) return false;
    if (before.kind == Markup::kFound) {
      const size_t name_end = text.find_first_of("\"\\\n", before.end);
      if (name_end == std::string_view::npos) return false;
      const Markup after = match_markup(text.substr(name_end), kAfterName);
      if (after.kind == Markup::kPossible) return false;
      const std::string_view name = text.substr(before.end, name_end - before.end);
      if (after.kind == Markup::kFound && is_callable(name)) {
        begin_call(name, parts);
        held_.erase(0, object_ + name_end + after.end - 1);
        state_ = State::kArguments;
        return true;
      }
    }
    state_ = State::kWhole;
    return true;
  }

  bool read_whole(std::vector<Part>& parts) {
    scanned_ += scanner_.scan(std::string_view(held_).substr(scanned_));
    if (!scanner_.closed()) return false;
    Json call = parse_or_null(std::string_view(held_).substr(object_, scanned_ - object_));
    const Json& name = call["name"];
    if (!name.is_string() || !is_callable(name.get_ref<const std::string&>())) {
      release(scanned_, Part::kContent, parts);
      state_ = bare_ ? State::kNoMoreCalls : State::kText;
      return true;
    }
    begin_call(name.get_ref<const std::string&>(), parts);
    const Json arguments = call.value("arguments", call.value("parameters", Json::object()));
    append(parts, Part::kArguments,
           arguments.is_string() ? arguments.get<std::string>() : arguments.dump());
    held_.erase(0, scanned_);
    end_call();
    return true;
  }

  static Json parse_or_null(std::string_view text) {
    try {
      return parse_json(text);
    } catch (const Error&) {
      return nullptr;
    }
  }

  // Without tags, an object with a name may as well be an answer.
  bool is_callable(std::string_view name) const {
    return bare_ ? find_tool(name) != nullptr : !name.empty();
  }

  void end_call() {
    ++ended_;
    trailers_ = kTrailers;
    state_ = State::kText;
  }

  const bool bare_;
  State state_ = State::kText;
  ObjectScanner scanner_;
  size_t object_ = 0;  // Where the call's object starts in held_.
  size_t scanned_ = 0;
};

}  // namespace

std::unique_ptr<ToolCallParser> make_json_call_parser(ToolFormat format,
                                                      std::shared_ptr<const Json> tools) {
  return std::make_unique<JsonCallParser>(format, std::move(tools));
}

}  // namespace plait
