#!/usr/bin/env bash
# Writes the Python stubs for protos/ into the given folder (default: sdk).
# The generator needs an older protobuf than the product runs on, so it gets its own environment.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-sdk}
tools=.venv/stub-tools

[ -d $tools ] || .venv/bin/python -m venv --without-pip $tools
.venv/bin/pip --python $tools/bin/python install --quiet --group stubs
find protos -name '*.proto' -print0 |
  xargs -0 $tools/bin/python -m grpc_tools.protoc -I protos --python_out="$out" --pyi_out="$out" --grpc_python_out="$out"
