#!/usr/bin/env bash
# Installs what the tests of the other languages' examples, of the deployment files and of GGUF need.
# For Debian 12, as root, with Node.js and micromamba present. Without them, those tests are skipped.
set -euo pipefail
cd "$(dirname "$0")/.."

debian=(
  golang-go golang-google-grpc-dev protoc-gen-go protoc-gen-go-grpc
  golang-google-protobuf-dev golang-github-golang-protobuf-1-5-dev
  default-jdk-headless libgrpc-java libgoogle-common-protos-java libnetty-java libperfmark-java
  libprotobuf-java libguava-java libgeronimo-annotation-1.3-spec-java
  protobuf-compiler protobuf-compiler-grpc-java-plugin
)
if ! dpkg --status "${debian[@]}" >/dev/null 2>&1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${debian[@]}"
fi
[ -x .tools/bin/llama-quantize ] && [ -x .tools/bin/valkey-server ] ||
  micromamba create --yes --quiet --prefix "$PWD/.tools" --channel conda-forge \
    docker-compose grpcurl kustomize valkey-server 'llama.cpp=*=cpu*'
