#include "engine/outlets.h"

#include <utility>

namespace plait {

OutputCallback Outlets::open(RequestId id, OutputCallback callback) {
  const auto outlet = std::make_shared<Outlet>(id, std::move(callback));
  const std::lock_guard lock(mutex_);
  open_.emplace(id, outlet);
  return [this, outlet](const Output& output) {
    const std::lock_guard own(outlet->mutex);
    send(*outlet, output);
  };
}

void Outlets::send(Outlet& outlet, const Output& output) {
  if (!outlet.callback) return;
  if (!output.finish) return outlet.callback(output);
  {
    // First, so that whoever has seen a request end finds its place in the queue free.
    const std::lock_guard lock(mutex_);
    open_.erase(outlet.id);
  }
  std::exchange(outlet.callback, nullptr)(output);
}

void Outlets::fail_all(std::string_view error) {
  std::unique_lock lock(mutex_);
  const auto outlets = open_;
  lock.unlock();
  for (const auto& [id, outlet] : outlets) {
    const std::unique_lock own(outlet->mutex, std::try_to_lock);
    if (own) send(*outlet, {.finish = FinishReason::kError, .error = error});
  }
}

int Outlets::count() const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(open_.size());
}

}  // namespace plait
