# Sourced by every script: the checkout, the cache folder, and messages.
# shellcheck shell=bash disable=SC2034

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/plait

say() { echo "plait: $*" >&2; }

fail() {
  say "$*"
  exit 1
}

prefix_of() { "$root/scripts/prefix.sh" "$1"; }
