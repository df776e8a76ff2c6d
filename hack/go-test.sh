#!/bin/sh
# Usage: go-test.sh ARG...
# Runs go test, under the race detector where there is the C compiler it needs. make lint runs go vet.
set -eu

cc=$(go env CC)
if command -v "${cc%% *}" >/dev/null; then
	CGO_ENABLED=1 exec go test -vet=off -race "$@"
fi
if [ -n "${CI:-}" ]; then
	echo "CI must run the race detector, which needs a C compiler: install $cc." >&2
	exit 1
fi
echo "NOTICE: testing WITHOUT the race detector, which needs a C compiler ($cc was not found)." >&2
CGO_ENABLED=0 exec go test "$@"
