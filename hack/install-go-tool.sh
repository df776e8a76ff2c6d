#!/bin/sh
# Usage: install-go-tool.sh DIR PACKAGE@VERSION
# Installs a Go program into DIR, unless that version is already there.
set -eu

dir=$1 package=${2%@*} version=${2##*@}
have=$(go version -m "$dir/${package##*/}" 2>/dev/null | awk '$1 == "mod" {print $3}')
[ "$have" != "$version" ] || exit 0

echo "Installing $2 into $dir" >&2
mkdir -p "$dir"
GOBIN=$(cd "$dir" && pwd) go install "$2"
