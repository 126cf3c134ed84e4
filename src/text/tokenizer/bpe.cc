#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/format.h"
#include "text/utf8.h"

namespace plait::tokenizer {
namespace {

// Printable Latin-1 bytes stand for themselves. The other 68 take the codes from 256 up, in order.
constexpr auto kByteOfCode = [] {
  std::array<int, 256 + 68> table{};
  size_t next_spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    table[static_cast<size_t>(byte)] = printable ? byte : -1;
    if (!printable) table[next_spare++] = byte;
  }
  return table;
}();

uint64_t pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

}  // namespace

std::optional<std::string> bytes_of_spelling(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const utf8::Character character = utf8::first(spelling);
    if (character.code >= kByteOfCode.size() || kByteOfCode[character.code] < 0)
      return std::nullopt;
    bytes.push_back(static_cast<char>(kByteOfCode[character.code]));
    spelling.remove_prefix(character.bytes);
  }
  return bytes;
}

Bpe::Bpe(const Spec& spec)
    : bytes_(spec.vocabulary.size()),
      ignore_merges_(spec.ignore_merges),
      merges_to_itself_(spec.vocabulary.size()) {
  ids_.reserve(bytes_.size());
  for (size_t id = 0; id < bytes_.size(); ++id) {
    bytes_[id] = bytes_of_spelling(spec.vocabulary[id]).value_or("");
    if (!bytes_[id].empty()) ids_.emplace(bytes_[id], static_cast<int32_t>(id));
  }
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    byte_ids_[byte] = find_bytes(std::string(1, static_cast<char>(byte)));
    if (byte_ids_[byte] == kNone && spec.has_unknown_token) {
      throw Error(str("byte {} has no token, and \"unk_token\" is not supported", byte));
    }
  }
  merges_.reserve(spec.merges.size());
  uint32_t rank = 0;
  for (const auto& [left, right] : spec.merges) {
    const auto left_id = find_spelling(left);
    const auto right_id = find_spelling(right);
    const auto id = find_spelling(left + right);
    if (!left_id || !right_id || !id) {
      throw Error(str(R"(the merge of "{}" and "{}" is outside the vocabulary)", left, right));
    }
    merges_[pack(*left_id, *right_id)] = {rank++, *id};
  }
}

int32_t Bpe::find_bytes(std::string_view bytes) const {
  const auto found = ids_.find(bytes);
  return found == ids_.end() ? kNone : found->second;
}

std::optional<int32_t> Bpe::find_spelling(std::string_view spelling) const {
  const int32_t id = find_bytes(bytes_of_spelling(spelling).value_or(""));
  return id == kNone ? std::nullopt : std::optional(id);
}

// The merge of the symbol at `position` with the next one.
const Bpe::Merge* Bpe::find_merge(const Scratch& scratch, int32_t position) const {
  if (position == kNone) return nullptr;
  const Scratch::Symbol& left = scratch.symbols[position];
  if (left.id == kNone || left.next == kNone) return nullptr;
  const auto found = merges_.find(pack(left.id, scratch.symbols[left.next].id));
  return found == merges_.end() ? nullptr : &found->second;
}

// Lowest rank first, and leftmost among equals.
void Bpe::merge_all(Scratch& scratch) const {
  auto& [symbols, heap] = scratch;
  const auto offer = [&](int32_t position) {
    if (const Merge* merge = find_merge(scratch, position)) {
      scratch.heap.push_back(pack(merge->rank, position));
      std::ranges::push_heap(scratch.heap, std::greater());
    }
  };
  for (int32_t position = 0; position < std::ssize(symbols); ++position) offer(position);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater());
    const uint64_t best = heap.back();
    heap.pop_back();
    const auto position = static_cast<int32_t>(best & 0xFFFFFFFFU);
    const Merge* merge = find_merge(scratch, position);
    if (merge == nullptr || merge->rank != best >> 32) continue;  // A neighbour merged first.
    Scratch::Symbol& left = symbols[position];
    Scratch::Symbol& right = symbols[left.next];
    left.id = merge->id;
    left.next = right.next;
    right.id = kNone;
    if (left.next != kNone) symbols[left.next].previous = position;
    offer(left.previous);
    offer(position);
  }
}

void Bpe::encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  const int32_t whole = find_bytes(word);
  if (whole != kNone &&
      (ignore_merges_ || merges_to_itself_[whole].load(std::memory_order_relaxed))) {
    ids.push_back(whole);
    return;
  }
  auto& symbols = scratch.symbols;
  symbols.clear();
  for (const char byte : word) {
    const int32_t id = byte_ids_[static_cast<uint8_t>(byte)];
    const auto position = static_cast<int32_t>(symbols.size());
    // Some vocabularies lack a few control bytes. The reference drops those.
    if (id != kNone) symbols.push_back({id, position - 1, position + 1});
  }
  if (symbols.empty()) return;
  symbols.back().next = kNone;
  merge_all(scratch);
  for (int32_t at = 0; at != kNone; at = symbols[at].next) ids.push_back(symbols[at].id);
  if (symbols[0].id == whole) merges_to_itself_[whole].store(true, std::memory_order_relaxed);
}

}  // namespace plait::tokenizer
