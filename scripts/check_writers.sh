#!/usr/bin/env bash
# Usage: check_writers.sh --work FOLDER [--plait BINARY] [--device NAME] [PATTERN]
# Installs the real quantisers, and runs tests/writers/check.py with them.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

base=$(prefix_of test)

# Prints the Python of an environment that has pins/NAME.txt over the tests' packages.
python_with() {
  local pins=$root/scripts/pins/$1.txt
  local venv
  venv=$cache/venv/$1-$({ echo "$base" && cat "$pins"; } | sha256sum | cut -c1-12)
  if [[ ! -e $venv/.complete ]]; then
    say "installing the '$1' packages from PyPI into $venv"
    "$base/bin/python" -m venv --clear --system-site-packages "$venv" &&
      "$venv/bin/pip" install --quiet --no-deps --no-compile --requirement "$pins" >&2 ||
      fail "could not install $pins"
    touch "$venv/.complete"
  fi
  echo "$venv/bin/python"
}

python=$(python_with writers)
gptqmodel=$(python_with gptqmodel)
PYTHONPATH=$root/tests/e2e exec "$python" "$root/tests/writers/check.py" \
  --gptqmodel-python "$gptqmodel" "$@"
