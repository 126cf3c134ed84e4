// How what a tracer looks at gets to the host, without a wait and from inside graphs too.
//
// Ops append to a buffer on the device, which is copied to a pinned page and begun anew whenever it
// is full or a step's turn ends. A graph fills such a buffer from its start, in the same way at
// every replay, so it only has to remember what it put where.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "ops/digest.h"
#include "trace/forwarding_device.h"
#include "trace/place.h"

namespace plait::trace {

struct Probe {
  enum Kind : uint8_t {
    // The batch of the probes that follow.
    kRows,
    kSeqs,
    kSampleRows,
    kDigests,
    kValues,   // The whole tensor of the digests before it.
    kRawBest,  // Lists of ops/best_logits.h.
    kProcessedBest,
  };

  Kind kind = kDigests;
  Tensor shape;  // Of what it stands for. It has no data.
  const char* op = nullptr;
  const char* tensor = nullptr;
  Place place;
  DigestArgs::Kind items = DigestArgs::kRows;
  int first_row = 0;
  bool sampled = false;  // As in StepPart.
  bool masked = false;   // As in OpOutput.
  int inexact_rows =
      0;  // After SeqInfo::since. They lack some of their window, and nobody reads them.
  size_t offset = 0;
};

struct ProbePage {
  Buffer memory;  // Pinned.
  size_t bytes = 0;
  std::vector<Probe> probes;
  Buffer source;

  template <typename T>
  const T* data_of(const Probe& probe) const {
    return reinterpret_cast<const T*>(static_cast<const std::byte*>(memory.get()) + probe.offset);
  }
};

class ProbeLog final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  // Where pages go from now on. With null, nothing is logged but for graphs.
  void direct(std::vector<ProbePage>* pages);
  bool wanted() const { return capturing_ || pages_ != nullptr; }

  // Room on the device, which the caller's next op fills. Null if it need not.
  void* add(Probe probe, size_t bytes);
  // Pages are whole once the queue has passed the `direct` after them. Then they can come back.
  void recycle(std::vector<ProbePage>& pages);

  std::unique_ptr<Graph> capture(const std::function<void()>& work) override;

 private:
  class ProbedGraph;

  struct Filling {
    Buffer buffer;
    size_t bytes = 0;
    std::vector<Probe> probes;
  };

  void grow(size_t bytes);
  void flush();
  void send(Filling filling);

  Filling filling_;
  size_t capacity_ = 0;
  bool capturing_ = false;
  std::vector<ProbePage>* pages_ = nullptr;
  std::multimap<size_t, Buffer> spare_;
};

}  // namespace plait::trace
