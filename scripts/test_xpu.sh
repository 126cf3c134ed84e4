#!/usr/bin/env bash
# Usage: test_xpu.sh FOLDER [STAGE...]
# Runs all that checks the SYCL back end, with the programs in FOLDER: on an Intel GPU if there is
# one, and otherwise on the CPU. The stages are ops, bits, server, parity, drafts and ranks. The
# default is all.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

(($# >= 1)) || fail "usage: test_xpu.sh FOLDER [STAGE...]"
bin=$(realpath "$1")
shift
stages=(ops bits server parity drafts ranks)
(($# > 0)) || set -- "${stages[@]}"
source "$root/scripts/sharded.sh"

run_pytest() {
  (cd "$root/tests/e2e" && "$(prefix_of test)/bin/python" -m pytest -q --plait "$bin/plait" \
    --device xpu "$@")
}

for stage in "$@"; do
  case $stage in
    ops)
      run_sharded "$bin/conformance_test" --gtest_filter='xpu*'
      run_sharded "$bin/xpu_test"
      ;;
    bits) run_sharded "$bin/engine_test" --gtest_filter='*/xpu_*-*deepseek*:*dspark*' ;;
    server) run_pytest test_xpu.py ;;
    parity) run_pytest test_parity{,_quantised,_real}.py -k 'not (fault or misread or full_width)' ;;
    drafts) run_pytest test_speculation.py -k 'crowd and (mtp or ngram)' ;;
    ranks)
      run_pytest test_parallel.py::test_qwen'['hybrid-4-{TP4,EP2,PP2,TP2-PP2,fp8-TP4}']' \
        'test_parallel.py::test_every_format_splits[quark-int8]' \
        test_parallel_bits.py::test_a_crowd_under_pressure'['mtp-{TP4-TP4,PP2-TP1}']'
      ;;
    *) fail "there is no stage '$stage'; they are ${stages[*]}" ;;
  esac
done
