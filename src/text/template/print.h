// Values as text, exactly as Python writes them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/template/value.h"

namespace plait::jinja {

// Python's str and repr.
void append_text(std::string& out, const Value& value);
std::string to_text(const Value& value);
std::string to_repr(const Value& value);

// The options of json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style);

// `format % values`, with %s, %r, %d, %i, %f and %.Nf.
std::string format_percent(std::string_view format, const List& values);

// str.format, with {}, {0} and {name}.
std::string format_braces(std::string_view format, const Arguments& arguments);

}  // namespace plait::jinja
