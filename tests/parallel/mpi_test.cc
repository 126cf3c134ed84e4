// The MPI module, as a job of one process. Jobs of several are in tests/e2e/test_parallel.py.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <stdexcept>

#include "base/error.h"
#include "parallel/mpi_world.h"

namespace plait {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

// One test, since a process may start MPI only once.
TEST(Mpi, AnErrorIsThrownAndBreaksOnlyItsWire) {
  std::unique_ptr<MpiWorld> world;
  try {
    world = open_mpi_world();
  } catch (const ConfigError&) {
    GTEST_SKIP() << "needs a build with --mpi";
  }
  const std::vector<std::byte> message(3, std::byte{7});
  const std::unique_ptr<Wire> to_nobody = world->wire_to(1);
  const auto names_the_cause = ThrowsMessage<std::runtime_error>(HasSubstr("invalid rank"));
  EXPECT_THAT([&] { to_nobody->send(message); }, names_the_cause);
  EXPECT_THAT([&] { return to_nobody->receive(1s); }, names_the_cause);

  const std::unique_ptr<Wire> to_self = world->wire_to(0);
  to_self->send(message);
  to_self->send(message);  // Left for the world's end to receive.
  EXPECT_EQ(to_self->receive(10s), message);
}

}  // namespace
}  // namespace plait
