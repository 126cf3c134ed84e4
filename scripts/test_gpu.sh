#!/usr/bin/env bash
# Usage: test_gpu.sh FOLDER PYTHON [STAGE...]
# Runs all that checks the GPU, with the programs in FOLDER (a build, or a bundle's bin).
# The stages are ops, bits, parity, deepseek, ranks, trace, memcheck and racecheck (default: all).
# The tests of full-width layers need a PYTHON whose PyTorch has CUDA, and ranks needs NCCL.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

(($# >= 2)) || fail "usage: test_gpu.sh FOLDER PYTHON [STAGE...]"
bin=$(realpath "$1")
python=$2
shift 2
stages=(ops bits parity deepseek ranks trace memcheck racecheck)
(($# > 0)) || set -- "${stages[@]}"
source "$root/scripts/sharded.sh"

sanitize() {
  command -v compute-sanitizer >/dev/null ||
    fail "$1 needs compute-sanitizer on the PATH; it comes with the CUDA toolkit"
  run_sharded compute-sanitizer --tool "$1" --error-exitcode 1 "$bin/conformance_test" \
    --gtest_filter="$2"
}

# racecheck is hundreds of times slower than a plain run, so it gets a case for each kind of kernel.
race_cases=(
  linear.fp8_k576_n400_gated linear.bf16_k200_n576_accumulate_bias norm_linear.fp8_and_bf16
  moe.fp8_shared attention.dim256_group6_gated gated_delta.key128_value128 sample.vocabulary257
  attention.fp8_dim256_group3_exact_keys
  score.vocabulary257 steer.vocabulary257 filter.vocabulary2003 begin_step.sequences_9
  linear.int8_dynamic_gated linear.int4_g128_gated linear.nvfp4_bias moe.int4_g128_whole_blocks
  gated_delta.bf16_drafts_7 attention.mask_window_whole_block 'drafts.*' shift_rows.page_edges
  mx_experts.tiny_rounds mix_streams.width32 sparse_attention.packed_heads64_window5_top3_ratio2
  mx_linear.fp4_k512_n256 choose_entries.top12_candidates
  'merge_choices.*' attention.dealt2_dim256_gated 'digest.*'
)

for stage in "$@"; do
  case $stage in
    ops) run_sharded "$bin/conformance_test" --gtest_filter='cuda*' ;;
    bits) run_sharded "$bin/engine_test" --gtest_filter='*/cuda_*:*/portable_*' ;;
    parity)
      "$python" -m pytest -q "$root"/tests/e2e/test_parity{,_quantised,_state,_drafters}.py \
        --plait "$bin/plait" --device cuda
      ;;
    deepseek)
      "$python" -m pytest -q "$root"/tests/e2e/test_deepseek_{golden,parity,bits,drafts}.py \
        --plait "$bin/plait" --device cuda -k 'not (cpu or reference or fp32)'
      ;;
    ranks)
      "$python" -m pytest -q "$root"/tests/e2e/test_parallel{,_bits,_faults}.py \
        --plait "$bin/plait" --device cuda -k 'not (fp32 or mpirun or launcher)'
      ;;
    trace)
      "$python" -m pytest -q "$root"/tests/e2e/test_{trace,trace_tools,timeline}.py \
        --plait "$bin/plait" --device cuda -k 'not (real_model or crash)'
      ;;
    memcheck) sanitize memcheck 'cuda*-*.large_*' ;;
    racecheck) sanitize racecheck "$(printf 'cuda*/%s:' "${race_cases[@]}")" ;;
    *) fail "there is no stage '$stage'; they are ${stages[*]}" ;;
  esac
done
