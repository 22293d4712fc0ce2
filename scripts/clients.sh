#!/usr/bin/env bash
# Generates the Go, TypeScript and Java stubs, and builds each example as examples/LANGUAGE/build/chat.
# The Go and Java libraries are Debian's: see toolchains.sh. Call it as `make clients`.
set -euo pipefail
cd "$(dirname "$0")/.."

launcher() {
  printf '#!/bin/sh\nexec %s "$@"\n' "$1" >build/chat
  chmod +x build/chat
}

npm ci --prefix examples/typescript --silent --no-audit --no-fund
buf generate

cd examples/typescript
node_modules/.bin/tsc
launcher 'node "$(dirname "$0")/chat.js"'

cd ../java
jars=$(printf '/usr/share/java/%s.jar:' grpc-{api,context,core,netty,protobuf,protobuf-lite,stub} guava \
  netty-{buffer,codec,codec-http,codec-http2,common,handler,handler-proxy,resolver,transport} \
  netty-transport-native-unix-common perfmark-api protobuf proto-google-common-protos geronimo-annotation-1.3-spec)
javac -nowarn -classpath "$jars" -sourcepath gen -d build ChatExample.java
launcher "java -classpath $jars\"\$(dirname \"\$0\")\" ChatExample"

# Debian's Go libraries are laid out as a GOPATH, not as modules.
cd ../go
gopath=$(mktemp -d)
trap 'rm -rf "$gopath"' EXIT
mkdir -p "$gopath/src/tokenloom"
cp -r main.go gen "$gopath/src/tokenloom"
GO111MODULE=off GOPATH=$gopath:/usr/share/gocode go build -o build/chat tokenloom
