#!/usr/bin/env bash
# Writes the Python stubs for protos/ into sdk/ and common/ of the given folder (default: the checkout).
# The generator needs an older protobuf than the product runs on, so it gets its own environment.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-.}
tools=.venv/stub-tools

[ -d $tools ] || .venv/bin/python -m venv --without-pip $tools
.venv/bin/pip --python $tools/bin/python install --quiet --group stubs

generate() {
  local folder=$out/$1
  shift
  mkdir -p "$folder"
  $tools/bin/python -m grpc_tools.protoc --python_out="$folder" --pyi_out="$folder" --grpc_python_out="$folder" "$@"
}
generate sdk -I protos protos/tokenloom/v1/*.proto
# The mapped path puts the link's stubs in tokenloom_common, and leaves their names on the wire as they are.
generate common -I tokenloom_common=protos/tokenloom/executor/v1 -I protos tokenloom_common/executor.proto
