#include "ops/ngrams.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace plait {

uint64_t NgramLookup::row_of(int table, int column, const int32_t* tokens) const {
  const NgramTable& own = tables[table];
  uint64_t hash = 0;
  for (int i = 0; i < 2 + column / heads; ++i) {
    hash ^= token_map[tokens[i] == kBeforeStart ? pad_token : tokens[i]] * own.multipliers[i];
  }
  return own.offsets[column] + hash % own.primes[column];
}

void NgramLookup::gather(int table, const int32_t* tokens, std::byte* entry) const {
  constexpr int kLineBytes = 64;
  const NgramTable& own = tables[table];
  const int groups = width / kMicroGroup;
  // Every row misses the caches, so all are asked for before the first is waited for.
  for (int column = 0; column < columns(); ++column) {
    const uint64_t row = row_of(table, column, tokens);
    for (int i = 0; i < width; i += kLineBytes)
      __builtin_prefetch(own.codes.get() + row * width + i);
    __builtin_prefetch(own.scales.get() + row * groups);
  }
  std::byte* scales = entry + format().code_bytes();
  for (int column = 0; column < columns(); ++column) {
    const uint64_t row = row_of(table, column, tokens);
    std::memcpy(entry + column * width, own.codes.get() + row * width, width);
    std::memcpy(scales + column * groups, own.scales.get() + row * groups, groups);
  }
}

void NgramLookup::page_in(int table, const int32_t* tokens) const {
  static const auto kPageBytes = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  const auto ask = [](const std::byte* rows, uint64_t row, size_t bytes) {
    const std::byte* first = rows + row * bytes;
    const size_t lead = reinterpret_cast<uintptr_t>(first) % kPageBytes;
    ::madvise(const_cast<std::byte*>(first - lead), lead + bytes, MADV_WILLNEED);
  };
  for (int column = 0; column < columns(); ++column) {
    const uint64_t row = row_of(table, column, tokens);
    ask(tables[table].codes.get(), row, width);
    ask(tables[table].scales.get(), row, width / kMicroGroup);
  }
}

}  // namespace plait
