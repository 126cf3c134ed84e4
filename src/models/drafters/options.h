// What speculation is asked for.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

namespace plait {

enum class DraftMethod : uint8_t {
  kNone,
  kAuto,  // The one that the folder's drafter is for. Without a folder: the checkpoint's own, if
          // any.
  kMtp,
  kNgram,
  kDraftModel,
  kEagle3,
  kDFlash,  // DFlash2 too.
  kDSpark,
};

// As in --speculative-config.
std::string_view name_of(DraftMethod method);

struct SpeculationOptions {
  DraftMethod method = DraftMethod::kNone;
  std::filesystem::path folder;  // Of a drafter with files of its own.
  std::optional<int> drafts;     // The most in a step.
  // For kNgram: how many of the last tokens have to match, and how many count.
  int least_match = 3;
  int most_match = 5;
  bool or_look_up = false;  // kAuto then means kNgram where it would mean none.
};

}  // namespace plait
