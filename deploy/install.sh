#!/bin/sh
# Adds a package to the image's Python, and fails if any package that the image had is changed.
# It takes the image's uv, whose override holds NCCL above torch's pin. pip would downgrade it.
set -eu
python="$(command -v python3)"
work="$(mktemp -d)"
trap 'rm -r "$work"' EXIT

uv pip list --python "$python" --format freeze > "$work/before"
uv pip install --python "$python" --no-cache "$@"
uv pip list --python "$python" --format freeze > "$work/after"

if grep -vxF -f "$work/after" "$work/before" >&2; then
    echo "Installing changed these packages of the image." >&2
    exit 1
fi
