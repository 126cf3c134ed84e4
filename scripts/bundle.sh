#!/usr/bin/env bash
# Usage: bundle.sh FOLDER EXECUTABLE...
# Copies built executables, stripped, into FOLDER/bin and the pinned libraries that they need into
# FOLDER/lib. The folder can be moved to any x86-64 Linux with glibc 2.28 or later.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

(($# >= 2)) || fail "usage: bundle.sh FOLDER EXECUTABLE..."
folder=$1
shift
core=$(prefix_of core)
strip=$core/bin/x86_64-conda-linux-gnu-strip

mkdir -p "$folder/bin" "$folder/lib"
for executable in "$@"; do
  "$strip" -o "$folder/bin/$(basename "$executable")" "$executable"
  while read -r name _ path _; do
    [[ $path == "$core"/* ]] || continue
    [[ $folder/lib/$name -nt $path ]] || "$strip" --strip-unneeded -o "$folder/lib/$name" "$path"
  done < <(ldd "$executable")
done
du -sh "$folder"
