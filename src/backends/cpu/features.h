// The x86 instructions that Highway has no target for.
#pragma once

namespace plait::cpu {

bool has_avx_vnni();
bool has_avx512_vnni();
// Whether the CPU has AMX for BF16 and INT8, and the system lets this process use it. Linux does so
// only on request. A refusal is logged.
bool enable_amx();

}  // namespace plait::cpu
