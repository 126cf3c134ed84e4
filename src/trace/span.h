// Stretches of time, on the host or on a device.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace plait::trace {

// One of our own identifiers, in a form that can go to another rank.
class Name {
 public:
  Name(std::string_view text = {}) { text.copy(letters_.data(), letters_.size() - 1); }
  Name(const char* text) : Name(std::string_view(text)) {}

  std::string_view view() const { return letters_.data(); }

 private:
  std::array<char, 24> letters_{};
};

enum class Track : uint8_t { kSteps, kOps, kIdle, kHost };

// Nanoseconds since 1970, by a clock that never jumps.
int64_t now_ns();

struct Span {
  Track track = Track::kHost;
  Name name;
  Name phase;  // What a summary counts it under.
  int64_t start_ns = 0;
  int64_t end_ns = 0;
  uint64_t step = 0;
  int32_t layer = 0;  // Of an op.
  int32_t rank = 0;
  int32_t thread = 0;  // On the host.
};

// An NVTX range, which costs a test of one pointer unless a profiler is attached.
class NamedRange {
 public:
  explicit NamedRange(const char* name);
  ~NamedRange();
  NamedRange(const NamedRange&) = delete;
  NamedRange& operator=(const NamedRange&) = delete;
};

// A phase of the host's work, on any thread. It is timed only while such spans are kept.
class HostSpan {
 public:
  explicit HostSpan(const char* name);
  ~HostSpan();
  HostSpan(const HostSpan&) = delete;
  HostSpan& operator=(const HostSpan&) = delete;

 private:
  NamedRange range_;
  const char* name_;
  int64_t start_ns_ = 0;
};

// For the whole process.
void keep_host_spans(bool keep);
// Moves those that have ended to `spans`.
void take_host_spans(int rank, std::vector<Span>& spans);

}  // namespace plait::trace
