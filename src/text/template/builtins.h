// The filters, tests, methods and functions that a template can name.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "text/template/value.h"

namespace plait::jinja {

// `self` is what stands before the `|`, the `is` or the dot.
using Builtin = Value (*)(const Value& self, const Arguments& arguments);

struct NamedBuiltin {
  std::string_view name;
  Builtin call;
};

inline Builtin look_up(std::span<const NamedBuiltin> table, std::string_view name) {
  for (const NamedBuiltin& entry : table) {
    if (entry.name == name) return entry.call;
  }
  return nullptr;
}

// Null for an unknown name.
Builtin find_filter(std::string_view name);
Builtin find_sequence_filter(std::string_view name);
Builtin find_test(std::string_view name);

// The method, bound to `self`.
std::optional<Value> find_method(const Value& self, std::string_view name);

// range, dict, and the two that transformers adds: raise_exception and strftime_now.
const Dict& global_functions();

// The arguments of dict() and namespace(), as entries.
Dict entries_of(const Arguments& arguments);

}  // namespace plait::jinja
