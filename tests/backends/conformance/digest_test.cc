#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "backends/conformance/harness/stage.h"
#include "backends/conformance/harness/suite.h"

namespace plait::conformance {
namespace {

using Bytes = std::vector<uint8_t>;

Bytes random_bytes(uint64_t seed, size_t count) {
  Bytes bytes(count);
  for (size_t i = 0; i < count; ++i) bytes[i] = keyed_bits(seed, i);
  return bytes;
}

void expect_digest(const Digest& got, std::span<const uint8_t> bytes, DType dtype, int position) {
  ASSERT_EQ(got.position, position);
  const size_t size = size_of(dtype);
  uint64_t hash = 0;
  double squares = 0;
  double sketch = 0;
  std::vector<float> finite;
  for (size_t i = 0; i < bytes.size() / size; ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i * size], size);
    hash += mix64(((i + 1) << 32) + bits);
    const float value = dtype == DType::kI32 || dtype == DType::kU8
                            ? static_cast<float>(static_cast<int32_t>(bits))
                            : load_as_float(bytes.data(), dtype, i);
    if (!std::isfinite(value)) continue;
    finite.push_back(value);
    sketch += mix64(i + 1) % 2 == 0 ? value : -value;
    squares += double{value} * value;
  }
  EXPECT_EQ(got.hash, hash);
  EXPECT_EQ(got.non_finite, bytes.size() / size - finite.size());
  EXPECT_EQ(got.least, finite.empty() ? 0 : std::ranges::min(finite));
  EXPECT_EQ(got.greatest, finite.empty() ? 0 : std::ranges::max(finite));
  EXPECT_FLOAT_EQ(got.norm, std::min<double>(std::sqrt(squares), 0x1.fffffep127));
  EXPECT_NEAR(got.sketch, std::clamp(sketch, -0x1.fffffep127, 0x1.fffffep127), 1e-5 * got.norm);
}

// Random bits have NaN and subnormal values among them. Row 0 is all poison.
Case rows(const char* name, DType dtype, int count, int cols) {
  const auto body = [=](Rig& rig) {
    const size_t stride = (cols + 3) * size_of(dtype);
    Bytes bytes = random_bytes(1, count * stride);
    std::fill_n(bytes.begin(), stride, kPoison);
    const Tensor x{const_cast<uint8_t*>(rig.constant(bytes)), dtype, count, cols, cols + 3};
    auto* out = rig.array<Digest>(count);
    rig.run([&] { rig.backend().digest({.x = x, .out = out}); }, Launch::kFromGraph);
    std::vector<Digest> got(count);
    rig.download(got.data(), out, count * sizeof(Digest));
    for (int row = 0; row < count; ++row)
      expect_digest(got[row], {&bytes[row * stride], cols * size_of(dtype)}, dtype, 0);
  };
  return {"digest", name, body, Case::kKnownAnswer};
}

// Slot 0 settles its first page with a plain row. Slot 1 has only drafts at its page's end, and
// slot 2 recalls one there. Slot 3 is a prompt.
void state(Rig& rig) {
  constexpr int kBlocks = 40;
  constexpr int kCols = 100;
  constexpr int kUnits = 3;
  Stage stage(
      rig, {.slots = 4, .max_tokens = 200, .blocks = kBlocks},
      {{.unit_bytes = 8}, {.kind = StateKind::kRecurrent, .unit_bytes = 512, .units = kUnits}});
  const std::array lengths{63, 62, 62};
  for (int slot = 0; slot < 4; ++slot) {
    stage.give_state_blocks(slot);
    stage.give_pages(slot, 192);
    if (slot < 3) stage.writer().add_prompt(slot, 0, lengths.at(slot), false);
  }
  stage.run_step([] {});
  const int32_t accepted = 3;
  rig.device().copy(stage.slots().accepted + 2, &accepted, sizeof(accepted));
  Bytes arena = random_bytes(2, kBlocks * stage.layout().block_bytes());
  rig.device().copy(stage.slots().arena, arena.data(), arena.size());

  stage.writer().add_generating(0, 1, true);
  stage.writer().add_verifying(1, 2);
  stage.writer().add_generating(2, 1, true);
  stage.writer().add_prompt(3, 0, 130, true);
  constexpr int kRows = 135;
  auto* out = rig.array<Digest>(kRows + 4);
  const PagedState pages = stage.layout().paged(0);
  const FixedState units = stage.layout().fixed(1);
  stage.run_step([&] {
    rig.backend().digest({DigestArgs::kPages,
                          {nullptr, DType::kBF16, kRows, kCols},
                          stage.batch(),
                          pages,
                          {},
                          1,
                          out});
    rig.backend().digest({DigestArgs::kUnits,
                          {nullptr, DType::kF32, 4, kCols},
                          stage.batch(),
                          {},
                          units,
                          kUnits,
                          out + kRows});
  });
  std::vector<Digest> got(kRows + 4);
  rig.download(got.data(), out, got.size() * sizeof(Digest));

  SlotTables host = stage.slots();
  Grid page_ids = rig.download(host.pages, DType::kI32, 4, host.max_pages);
  Grid block_ids = rig.download(host.blocks, DType::kI32, 4, host.state_blocks);
  host.pages = reinterpret_cast<int32_t*>(page_ids.row(0));
  host.blocks = reinterpret_cast<int32_t*>(block_ids.row(0));
  host.arena = reinterpret_cast<std::byte*>(arena.data());
  const std::map<int, std::pair<int, int>> settled{
      {0, {0, 63}}, {4, {2, 63}}, {68, {3, 63}}, {132, {3, 127}}};
  for (int row = 0; row < kRows; ++row) {
    SCOPED_TRACE(row);
    if (!settled.contains(row)) {
      EXPECT_EQ(got[row].position, kNoPosition);
      continue;
    }
    const auto [slot, position] = settled.at(row);
    const auto* page = reinterpret_cast<uint8_t*>(host.page(pages, slot, position / kPageTokens));
    expect_digest(got[row], {page, size_t{2} * kCols}, DType::kBF16, position);
  }
  for (int slot = 0; slot < 4; ++slot) {
    Bytes bytes;
    for (int unit = 0; unit < kUnits; ++unit) {
      const auto* data = reinterpret_cast<uint8_t*>(host.unit(units, slot, unit));
      bytes.insert(bytes.end(), data, data + 4 * kCols);
    }
    expect_digest(got[kRows + slot], bytes, DType::kF32, std::array{63, 62, 65, 129}.at(slot));
  }
}

const Case kCases[] = {
    rows("bf16", DType::kBF16, 9, 2049),
    rows("f32", DType::kF32, 3, 20001),
    rows("f16", DType::kF16, 300, 2),
    rows("e4m3", DType::kF8E4M3, 600, 1),
    rows("i32", DType::kI32, 5, 8),
    rows("u8", DType::kU8, 3, 700),
    {"digest", "state", state, Case::kKnownAnswer},
};

}  // namespace
}  // namespace plait::conformance
