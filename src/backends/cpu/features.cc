#include "backends/cpu/features.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/log.h"

namespace plait::cpu {
namespace {

struct Features {
  explicit Features(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }

  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

}  // namespace

bool has_avx_vnni() { return Features(0).eax >= 1 && (Features(1).eax & bit_AVXVNNI) != 0; }

bool has_avx512_vnni() { return (Features(0).ecx & bit_AVX512VNNI) != 0; }

bool has_avx512_bf16() { return Features(0).eax >= 1 && (Features(1).eax & bit_AVX512BF16) != 0; }

bool enable_amx() {
  constexpr unsigned kBF16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, since Linux 5.16.
  constexpr int kTileData = 18;
  if ((Features(0).edx & kBF16TileAndInt8) != kBF16TileAndInt8) return false;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return true;
  log_warning(
      "This CPU has AMX, but the system refused it ({}), so prompts will be slower. It needs Linux "
      "5.16 or later.",
      std::strerror(errno));
  return false;
}

}  // namespace plait::cpu
#endif
