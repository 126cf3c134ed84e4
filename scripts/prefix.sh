#!/usr/bin/env bash
# Usage: prefix.sh NAME
# Prints the folder that holds the conda-forge packages of pins/NAME.txt, installing them first if
# need be. The folder is named after the pins, so checkouts share it and it never goes stale.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

name=${1:-}
pins=$root/scripts/pins/$name.txt
[[ -f $pins ]] || fail "there is no pin list called '$name'; see scripts/pins/"
mapfile -t specs < <(grep -v '^#' "$pins")
prefix=$cache/prefix/$name-$(printf '%s\n' "${specs[@]}" | sha256sum | cut -c1-12)

install_with_micromamba() {
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "${specs[@]}"
}

install_with_rattler() {
  local wheel=py-rattler==0.30.0
  local site=$cache/${wheel/==/-}
  python3 -m pip --version >/dev/null 2>&1 ||
    fail "set-up needs micromamba, or Python 3.10 or later with pip; install either"
  [[ -d $site/rattler ]] || python3 -m pip install --quiet --disable-pip-version-check \
    --no-deps --target "$site" "$wheel"
  PYTHONPATH=$site python3 "$root/scripts/install_prefix.py" "$prefix" "${specs[@]}"
}

if [[ ! -e $prefix/.complete ]]; then
  mkdir -p "$cache/prefix"
  exec 9>"$prefix.lock"
  flock 9
  if [[ ! -e $prefix/.complete ]]; then
    say "installing the '$name' packages from conda-forge into $prefix"
    rm -rf "$prefix"
    if command -v micromamba >/dev/null; then
      install_with_micromamba >&2
    else
      install_with_rattler >&2
    fi
    touch "$prefix/.complete"
  fi
fi
echo "$prefix"
