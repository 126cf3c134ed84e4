// The op of ops/digest.h.
#include "ops/host_backend.h"

namespace plait {

void HostBackend::digest(const DigestArgs& args) {
  if (scratch().measuring()) return;
  pool().run(args.x.rows, [&](int item, int) {
    const int position = args.position(item);
    args.out[item] =
        (position == kNoPosition ? DigestSum() : args.sum(item, position)).finish(position);
  });
}

}  // namespace plait
