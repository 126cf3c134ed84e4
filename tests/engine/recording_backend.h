// Gives a host back end graphs like a GPU's: a capture runs the host's code once and nothing else,
// and a replay runs the recorded ops and no host code.
#pragma once

#include <memory>
#include <vector>

#include "trace/forwarding_backend.h"
#include "trace/forwarding_device.h"

namespace plait::test {

class RecordingBackend final : public InterceptingBackend<RecordingBackend> {
 public:
  explicit RecordingBackend(Backend& inner) : InterceptingBackend(inner), device_(inner.device()) {}

  Device& device() override { return device_; }
  int synchronizations() const { return device_.synchronizations; }

  template <typename Args>
  void intercept(const char* /*name*/, const Args& args, Op<Args> op) {
    if (device_.recorded == nullptr) return (inner_.*op)(args);
    const auto kept = std::make_shared<Kept<Args>>(args);
    std::byte* const top = top_of_scratch();
    device_.recorded->push_back([this, kept, op, top] {
      auto held = scratch().scope();
      held.take_array<std::byte>(top - top_of_scratch());
      (inner_.*op)(kept->args);
    });
  }

 private:
  using Work = std::vector<std::function<void()>>;

  // With what the arguments point to on the caller's stack.
  template <typename Args>
  struct Kept {
    explicit Kept(const Args& given) : args(given) {
      if constexpr (requires { *args.batch; }) args.batch = &(batch = *args.batch);
      if constexpr (requires { args.eligible; })
        args.eligible.batch = &(batch = *args.eligible.batch);
      if constexpr (requires { args.projections; }) {
        projections.assign(args.projections.begin(), args.projections.end());
        args.projections = projections;
      }
    }

    Args args;
    Batch batch;
    std::vector<Projection> projections;
  };

  class RecordedGraph final : public Graph {
   public:
    void replay() override {
      for (const auto& step : work) step();
    }

    Work work;
  };

  class RecordedEvent final : public Event {
   public:
    RecordedEvent(std::unique_ptr<Event> inner, Work*& recorded)
        : inner_(std::move(inner)), recorded_(recorded) {}

    void record() override {
      if (recorded_ == nullptr) return inner_->record();
      recorded_->emplace_back([this] { inner_->record(); });
    }
    bool done() const override { return true; }
    void wait() const override {}
    double seconds_since(const Event& earlier) const override {
      return inner_->seconds_since(*static_cast<const RecordedEvent&>(earlier).inner_);
    }

   private:
    std::unique_ptr<Event> inner_;
    Work*& recorded_;
  };

  class RecordingDevice final : public ForwardingDevice {
   public:
    using ForwardingDevice::ForwardingDevice;

    bool is_host() const override { return false; }
    Buffer allocate(size_t bytes) override {
      PLAIT_CHECK(recorded == nullptr, "a GPU cannot allocate during a capture");
      return inner_.allocate(bytes);
    }
    void copy(void* to, const void* from, size_t bytes) override {
      if (recorded == nullptr) return inner_.copy(to, from, bytes);
      recorded->emplace_back([=, this] { inner_.copy(to, from, bytes); });
    }
    void synchronize() override { ++synchronizations; }
    std::unique_ptr<Event> make_event() override {
      return std::make_unique<RecordedEvent>(inner_.make_event(), recorded);
    }
    std::unique_ptr<Graph> capture(const std::function<void()>& work) override {
      auto graph = std::make_unique<RecordedGraph>();
      recorded = &graph->work;
      work();
      recorded = nullptr;
      return graph;
    }

    Work* recorded = nullptr;
    int synchronizations = 0;
  };

  std::byte* top_of_scratch() { return scratch().scope().take_array<std::byte>(0); }

  RecordingDevice device_;
};

}  // namespace plait::test
