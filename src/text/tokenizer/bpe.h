// Byte-pair encoding of single words.
#pragma once

#include <array>
#include <atomic>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/spec.h"

namespace plait::tokenizer {

// Vocabularies spell each byte as one printable character, a space as "Ġ". This undoes that; it is
// empty if `spelling` has a character outside that alphabet.
std::optional<std::string> bytes_of_spelling(std::string_view spelling);

class Bpe {
 public:
  // Buffers that one thread reuses from word to word.
  struct Scratch {
    struct Symbol {
      int32_t id;  // kNone once merged into its left neighbour.
      int32_t previous;
      int32_t next;
    };
    std::vector<Symbol> symbols;
    std::vector<uint64_t> heap;  // A merge's rank above its position.
  };

  // Throws Error if a merge names a token that the vocabulary lacks.
  explicit Bpe(const Spec& spec);
  Bpe(const Bpe&) = delete;
  Bpe& operator=(const Bpe&) = delete;
  ~Bpe() = default;

  // Appends the word's tokens, in O(n log n).
  void encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const;

  std::optional<int32_t> find_spelling(std::string_view spelling) const;

 private:
  struct Merge {
    uint32_t rank;
    int32_t id;
  };

  static constexpr int32_t kNone = -1;

  int32_t find_bytes(std::string_view bytes) const;
  const Merge* find_merge(const Scratch& scratch, int32_t position) const;
  void merge_all(Scratch& scratch) const;

  std::vector<std::string> bytes_;  // By id. Owns the keys of ids_.
  boost::unordered_flat_map<std::string_view, int32_t> ids_;
  boost::unordered_flat_map<uint64_t, Merge> merges_;
  std::array<int32_t, 256> byte_ids_{};
  bool ignore_merges_;
  // By id: merging this token's bytes is known to give the token back. Most words are one token,
  // so this saves most merging. It is learnt in use, which keeps loading quick.
  mutable std::vector<std::atomic<bool>> merges_to_itself_;
};

}  // namespace plait::tokenizer
