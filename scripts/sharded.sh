# Sourced by the scripts that test a device, after common.sh. They name each `stage`.
# shellcheck shell=bash disable=SC2154

shards=$(($(nproc) < 8 ? $(nproc) : 8))
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

# Runs a GoogleTest command in parallel shards. Here a skipped test is a failure.
run_sharded() {
  local shard pids=() status=0
  for ((shard = 0; shard < shards; ++shard)); do
    GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard "$@" >"$logs/$shard" 2>&1 &
    pids+=($!)
  done
  for shard in "${!pids[@]}"; do
    wait "${pids[shard]}" && ! grep -q SKIPPED "$logs/$shard" && continue
    head -n 200 "$logs/$shard"
    status=1
  done
  ((status == 0)) || fail "$stage failed"
  say "$stage: $(cat "$logs"/* | grep -c '  OK ]') tests passed"
}
