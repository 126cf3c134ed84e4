#!/usr/bin/env bash
# Usage: source_package.sh NAME
# Prints the folder that holds a source package of pins/sources.txt, unpacking it first if need be.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

pin=$(grep "^${1:?name a package}==" "$root/scripts/pins/sources.txt") ||
  fail "scripts/pins/sources.txt has no package called '$1'"
name=${pin%% *}
folder=$cache/source/${name/==/-}

if [[ ! -d $folder ]]; then
  say "fetching the source of $name from PyPI"
  mkdir -p "$cache/source"
  work=$(mktemp -d "$folder.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  "$(prefix_of core)/bin/python" -m pip download --quiet --disable-pip-version-check --no-deps \
    --no-binary "$1" --dest "$work" --requirement <(echo "$pin") >&2
  tar -xzf "$work"/*.tar.gz -C "$work"
  mv -T "$work/${folder##*/}" "$folder" || [[ -d $folder ]] # Another build may have been first.
fi
echo "$folder"
