// What Jinja's operators and subscripts do to values. Everything here throws Error.
#pragma once

#include <string_view>

#include "text/template/value.h"

namespace plait::jinja {

// `symbol` is one of + - * / // % ** ~.
Value compute(std::string_view symbol, const Value& left, const Value& right);

// `symbol` is one of == != < <= > >= in, or "not in".
bool compare(std::string_view symbol, const Value& left, const Value& right);

// `object.name` prefers a method, and `object[key]` an item. Each falls back on the other.
Value get_attribute(const Value& object, const Value& name);
Value get_item(const Value& object, const Value& key);

// A bound that is none is open.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

// What a loop visits: items, characters or keys.
List iterate(const Value& value);
bool is_iterable(const Value& value);
Integer length(const Value& value);

// A mapping's (key, value) tuples.
List pairs(const Dict& entries);

}  // namespace plait::jinja
