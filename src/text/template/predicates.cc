// Jinja's tests: what follows `is`.
#include <array>

#include "text/template/builtins.h"
#include "text/template/operators.h"
#include "text/template/print.h"
#include "text/template/python_strings.h"

namespace plait::jinja {
namespace {

using enum Kind;

template <Kind... Kinds>
Value is_kind(const Value& self, const Arguments& arguments) {
  arguments.bind({});
  return (self.is(Kinds) || ...);
}

Value is_defined(const Value& self, const Arguments& arguments) {
  return !is_kind<kUndefined>(self, arguments).truthy();
}

template <bool Expected>
Value is_constant(const Value& self, const Arguments& arguments) {
  return is_kind<kBool>(self, arguments).truthy() && self.truthy() == Expected;
}

Value operand(const Arguments& arguments) {
  Value other = arguments.bind({"other"})[0];
  if (!other.given()) other.refuse("a value to compare with");
  return other;
}

template <char... Symbol>
Value holds(const Value& self, const Arguments& arguments) {
  return compare(std::string{Symbol...}, self, operand(arguments));
}

template <int Remainder>
Value has_parity(const Value& self, const Arguments& arguments) {
  arguments.bind({});
  return compute("%", self, Integer{2}) == Integer{Remainder};
}

Value is_divisible(const Value& self, const Arguments& arguments) {
  return compute("%", self, operand(arguments)) == Integer{0};
}

// Python's `is` has a fixed meaning only for none, the booleans and small numbers.
Value is_same(const Value& self, const Arguments& arguments) {
  const Value other = operand(arguments);
  return self.kind() == other.kind() && self == other;
}

template <bool Upper>
Value has_case(const Value& self, const Arguments& arguments) {
  arguments.bind({});
  const std::string text = to_text(self);
  return upper(text) != lower(text) && text == (Upper ? upper(text) : lower(text));
}

// Jinja's undefined value can be called, indexed and iterated, as far as its tests can tell.
constexpr auto kTests = std::to_array<NamedBuiltin>({
    {"boolean", is_kind<kBool>},
    {"callable", is_kind<kFunction, kUndefined>},
    {"defined", is_defined},
    {"divisibleby", is_divisible},
    {"even", has_parity<0>},
    {"false", is_constant<false>},
    {"float", is_kind<kFloat>},
    {"in", holds<'i', 'n'>},
    {"integer", is_kind<kInteger>},
    {"iterable", is_kind<kString, kList, kTuple, kGenerator, kDict, kUndefined>},
    {"lower", has_case<false>},
    {"mapping", is_kind<kDict>},
    {"none", is_kind<kNone>},
    {"number", is_kind<kBool, kInteger, kFloat>},
    {"odd", has_parity<1>},
    {"sameas", is_same},
    {"sequence", is_kind<kString, kList, kTuple, kDict, kUndefined>},
    {"string", is_kind<kString>},
    {"true", is_constant<true>},
    {"undefined", is_kind<kUndefined>},
    {"upper", has_case<true>},
    {"==", holds<'=', '='>},
    {"eq", holds<'=', '='>},
    {"equalto", holds<'=', '='>},
    {"!=", holds<'!', '='>},
    {"ne", holds<'!', '='>},
    {"<", holds<'<'>},
    {"lt", holds<'<'>},
    {"lessthan", holds<'<'>},
    {"<=", holds<'<', '='>},
    {"le", holds<'<', '='>},
    {">", holds<'>'>},
    {"gt", holds<'>'>},
    {"greaterthan", holds<'>'>},
    {">=", holds<'>', '='>},
    {"ge", holds<'>', '='>},
});

}  // namespace

Builtin find_test(std::string_view name) { return look_up(kTests, name); }

}  // namespace plait::jinja
