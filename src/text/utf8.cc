#include "text/utf8.h"

#include <utf8proc.h>

#include <array>

namespace plait::utf8 {

Character first(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {.code = lead, .bytes = 1, .valid = true};
  if (lead < 0xC2 || lead > 0xF4) return {.bytes = 1};
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) {
    if (i == text.size()) return {.bytes = i, .cut = true};
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte < low || byte > high) return {.bytes = i};
    code = code << 6 | (byte & 0x3FU);
    low = 0x80;
    high = 0xBF;
  }
  return {.code = code, .bytes = length, .valid = true};
}

Character last(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && text.size() - start < 4 && is_continuation(text[start])) --start;
  const Character character = first(text.substr(start));
  return start + character.bytes == text.size() ? character : Character{.bytes = 1};
}

void append(std::string& text, char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto count = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), static_cast<size_t>(count));
}

size_t valid_bytes(std::string_view text) {
  size_t at = 0;
  while (at < text.size()) {
    if (is_ascii(text[at])) {
      ++at;
      continue;
    }
    const Character character = first(text.substr(at));
    if (!character.valid) break;
    at += character.bytes;
  }
  return at;
}

std::string_view append_repaired(std::string& text, std::string_view bytes) {
  while (true) {
    const size_t valid = valid_bytes(bytes);
    text.append(bytes.substr(0, valid));
    bytes.remove_prefix(valid);
    if (bytes.empty() || first(bytes).cut) return bytes;
    text.append(kReplacement);
    bytes.remove_prefix(first(bytes).bytes);
  }
}

bool is_white_space(char32_t code) {
  if (code <= 0x85) return code == ' ' || (code >= '\t' && code <= '\r') || code == 0x85;
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

}  // namespace plait::utf8
