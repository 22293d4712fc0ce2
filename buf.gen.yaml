# `buf generate` writes the public API's stubs for the examples. The Python ones are `make stubs`.
version: v2
clean: true
inputs:
  - directory: protos
    paths: [protos/tokenloom/v1]
  - directory: examples/protos
plugins:
  - {local: protoc-gen-go, out: examples/go/gen, opt: paths=source_relative}
  - {local: protoc-gen-go-grpc, out: examples/go/gen, opt: paths=source_relative}
  - local: examples/typescript/node_modules/.bin/protoc-gen-ts_proto
    out: examples/typescript/gen
    opt: [outputServices=grpc-js, importSuffix=.js, forceLong=bigint]
  - {protoc_builtin: java, out: examples/java/gen}
  - {local: grpc_java_plugin, out: examples/java/gen}
