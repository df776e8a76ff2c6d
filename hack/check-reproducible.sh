#!/bin/sh
# Usage: check-reproducible.sh [FLAGS OF hack/dist]
# Builds the last commit's release twice, and fails unless both have the same SHA256SUMS. The builds differ in folder,
# time, time zone and umask. The second has an empty build cache, unless SECOND_GOCACHE names one.
set -eu

root=$(git rev-parse --show-toplevel) commit=$(git rev-parse HEAD)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' INT TERM
first=$work/first second="$work/and then/second"

build() {
	clone=$1
	shift
	git clone --quiet --no-checkout "$root" "$clone"
	git -C "$clone" checkout --quiet --detach "$commit"
	go -C "$clone/hack/dist" run . -source "$clone" -out "$clone/dist" "$@"
}

(
	umask 022
	export TZ=UTC
	build "$first" "$@"
)
sleep 1 # Archives keep whole seconds.
(
	umask 077
	export TZ=Asia/Kolkata GOCACHE="${SECOND_GOCACHE:-$work/cache}"
	build "$second" "$@"
)

if ! diff "$first/dist/SHA256SUMS" "$second/dist/SHA256SUMS" >&2; then
	trap - EXIT
	echo "Two builds of $commit differ in the files above. Both are kept in $work." >&2
	exit 1
fi
echo "Two builds of $commit agree on all $(wc -l <"$first/dist/SHA256SUMS") files."
