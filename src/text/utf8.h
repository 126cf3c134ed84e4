// UTF-8, and the few character classes that tokenizers and templates share.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace plait::utf8 {

inline constexpr std::string_view kReplacement = "\xEF\xBF\xBD";  // U+FFFD

struct Character {
  char32_t code = 0xFFFD;
  size_t bytes = 0;  // If not valid: the longest start of a character, and at least one byte.
  bool valid = false;
  bool cut = false;  // Not valid, but only because the text ends.
};

constexpr bool is_ascii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }
constexpr bool is_continuation(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80;
}

// `text` must not be empty.
Character first(std::string_view text);
Character last(std::string_view text);

void append(std::string& text, char32_t code);

// The length of the longest valid prefix.
size_t valid_bytes(std::string_view text);

// Appends `bytes` with U+FFFD for each invalid sequence. A cut character at the end is not
// appended, but returned.
std::string_view append_repaired(std::string& text, std::string_view bytes);

// Unicode's White_Space property.
bool is_white_space(char32_t code);

template <typename Predicate>
std::string_view trim_left(std::string_view text, const Predicate& drop) {
  while (!text.empty() && drop(first(text).code)) text.remove_prefix(first(text).bytes);
  return text;
}

template <typename Predicate>
std::string_view trim_right(std::string_view text, const Predicate& drop) {
  while (!text.empty() && drop(last(text).code)) text.remove_suffix(last(text).bytes);
  return text;
}

}  // namespace plait::utf8
