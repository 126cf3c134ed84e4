// Finding markup in text that has not all arrived. In a pattern, a space stands for any run of
// white space, an empty one too. No pattern ends in one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace plait {

using Patterns = std::span<const std::string_view>;

struct Markup {
  enum Kind : uint8_t {
    kAbsent,
    kPossible,  // The text ends inside it.
    kFound,
  };

  Kind kind = kAbsent;
  size_t begin = 0;  // The text's size, if absent.
  size_t end = 0;
  size_t pattern = 0;
};

// At the start of the text. No pattern may be the start of another.
Markup match_markup(std::string_view text, Patterns patterns);
// At the first place where one is found or possible.
Markup find_markup(std::string_view text, Patterns patterns);

inline constexpr std::string_view kSpaces = " \t\r\n";
std::string_view trim_spaces(std::string_view text);

}  // namespace plait
