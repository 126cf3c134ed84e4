// The x86 instructions that Highway does not report by themselves.
#pragma once

namespace plait::cpu {

bool has_avx_vnni();
bool has_avx512_vnni();
bool has_avx512_bf16();
// Whether the CPU has AMX for BF16 and INT8, and the system lets this process use it. Linux does so
// only on request. A refusal is logged.
bool enable_amx();

}  // namespace plait::cpu
