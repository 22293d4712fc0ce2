#!/usr/bin/env bash
# Every check but the tests. Runs them all, then fails if any did. Call it as `make lint`.
set -uo pipefail
cd "$(dirname "$0")/.."

stubs_are_fresh() (
  fresh=$(mktemp -d)
  trap 'rm -rf "$fresh"' EXIT
  scripts/stubs.sh "$fresh" || exit
  sums() { (cd "$1" && find sdk/tokenloom common -name '*_pb2*.py*' ! -name '*.pyc' -exec cksum {} + | sort -k3); }
  diff <(sums .) <(sums "$fresh") || { echo "The stubs are stale: run 'make stubs'."; exit 1; }
)

failed=()
check() {
  echo "== $*"
  "$@" || failed+=("$*")
}

check ruff check
check ruff format --check
check mypy
check lint-imports --no-logo
check buf lint protos
check buf breaking protos --against protos/released.binpb
check stubs_are_fresh

for name in "${failed[@]}"; do echo "FAILED: $name"; done
[ ${#failed[@]} = 0 ]
