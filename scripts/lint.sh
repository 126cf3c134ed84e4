#!/usr/bin/env bash
# Usage: lint.sh [--fix] [--dir BUILD_FOLDER] [PATH...]
# Checks the files and folders given (default: all), or with --fix formats them.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

lint=$(prefix_of lint)
exec "$lint/bin/python" "$root/scripts/lint.py" --cache "$cache/lint" "$@"
