#include "base/error.h"

#include <cstdlib>

#include "base/log.h"

namespace plait {

void check_failed(const char* condition, const char* file, int line, std::string_view detail) {
  log_error("{}:{}: invariant `{}` is broken{}{}. This is a bug in Plait; please report it.", file,
            line, condition, detail.empty() ? "" : ": ", detail);
  std::abort();
}

}  // namespace plait
