#include "text/tokenizer/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "text/utf8.h"

namespace plait::tokenizer {
namespace {

using Code = utf8proc_int32_t;

struct Range {
  char32_t first;
  char32_t last;
};

// The library's tables stop at Unicode 9, so models were trained with newer characters left alone.
// These are the newer ones that today's tables would reorder or compose.
constexpr auto kNewerThanUnicode9 = std::to_array<Range>({
    {0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},
    {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},
    {0x1ABF, 0x1ADD},   {0x1AE0, 0x1AEB},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},
    {0x105C9, 0x105C9}, {0x105D2, 0x105D2}, {0x105DA, 0x105DA}, {0x105E4, 0x105E4},
    {0x10D24, 0x10D27}, {0x10D69, 0x10D6D}, {0x10EAB, 0x10EAC}, {0x10EFA, 0x10EFB},
    {0x10EFD, 0x10EFF}, {0x10F46, 0x10F50}, {0x10F82, 0x10F85}, {0x11070, 0x11070},
    {0x1133B, 0x1133B}, {0x11382, 0x11385}, {0x1138B, 0x1138B}, {0x1138E, 0x1138E},
    {0x11390, 0x11391}, {0x113B8, 0x113B8}, {0x113BB, 0x113BB}, {0x113C2, 0x113C2},
    {0x113C5, 0x113C5}, {0x113C7, 0x113C9}, {0x113CE, 0x113D0}, {0x1145E, 0x1145E},
    {0x11839, 0x1183A}, {0x11930, 0x11930}, {0x11935, 0x11935}, {0x11938, 0x11938},
    {0x1193D, 0x1193E}, {0x11943, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34},
    {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D42}, {0x11D44, 0x11D45},
    {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x1611E, 0x16129}, {0x1612F, 0x1612F},
    {0x16D63, 0x16D63}, {0x16D67, 0x16D6A}, {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E08F},
    {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF}, {0x1E4EC, 0x1E4EF},
    {0x1E5EE, 0x1E5EF}, {0x1E6E3, 0x1E6E3}, {0x1E6E6, 0x1E6E6}, {0x1E6EE, 0x1E6EF},
    {0x1E6F5, 0x1E6F5},
});

bool is_newer_than_unicode9(char32_t code) {
  const auto* range = std::ranges::lower_bound(kNewerThanUnicode9, code, {}, &Range::last);
  return range != kNewerThanUnicode9.end() && range->first <= code;
}

int combining_class(Code code) { return utf8proc_get_property(code)->combining_class; }

void append_decomposed(std::vector<Code>& codes, char32_t code) {
  std::array<Code, 4> parts{};  // The longest canonical decomposition.
  const auto count = utf8proc_decompose_char(static_cast<Code>(code), parts.data(), parts.size(),
                                             UTF8PROC_DECOMPOSE, nullptr);
  codes.insert(codes.end(), parts.begin(), parts.begin() + count);
}

// utf8proc's own ordering takes quadratic time on a long run of marks.
void order_marks(std::vector<Code>& codes) {
  const auto is_mark = [](Code code) { return combining_class(code) != 0; };
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if(run, codes.end(), is_mark);
    const auto end = std::find_if_not(run, codes.end(), is_mark);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, combining_class);
    run = end;
  }
}

void flush_composed(std::vector<Code>& codes, std::string& out) {
  if (codes.empty()) return;
  order_marks(codes);
  const auto count =
      utf8proc_normalize_utf32(codes.data(), std::ssize(codes),
                               static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE));
  for (const Code code : std::span(codes).first(static_cast<size_t>(count))) {
    utf8::append(out, static_cast<char32_t>(code));
  }
  codes.clear();
}

// How much of the text's start cannot change: ASCII, short of a letter that a mark may follow.
size_t settled_bytes(std::string_view text) {
  const auto ascii =
      static_cast<size_t>(std::ranges::find_if_not(text, utf8::is_ascii) - text.begin());
  return ascii == 0 || ascii == text.size() ? ascii : ascii - 1;
}

}  // namespace

std::string to_nfc(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  std::vector<Code> pending;
  while (!text.empty()) {
    size_t settled = settled_bytes(text);
    const utf8::Character character = utf8::first(text);
    if (is_newer_than_unicode9(character.code)) settled = character.bytes;
    if (settled > 0) {
      flush_composed(pending, out);
      out.append(text.substr(0, settled));
      text.remove_prefix(settled);
    } else {
      append_decomposed(pending, character.code);
      text.remove_prefix(character.bytes);
    }
  }
  flush_composed(pending, out);
  return out;
}

}  // namespace plait::tokenizer
