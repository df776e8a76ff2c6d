#!/bin/sh
# Usage: [BASE=COMMIT] check.sh GOLANGCI_LINT [GO_TEST_ARG...]
# Checks the packages whose files differ from BASE, committed or not,
# and says what is left for the full targets. BASE defaults to where this branch left main's upstream, or main.
set -euf

linter=$1
shift
# The same tags as in .golangci.yml, so that tests which are not run here still compile.
tags=e2e,e2enode,slow,chaosbugs,limits

default_base() {
	git merge-base HEAD 'main@{upstream}' 2>/dev/null || git merge-base HEAD main 2>/dev/null
}

changed_files() {
	git -c core.quotePath=false diff --name-only --no-renames "$1" --
	git -c core.quotePath=false ls-files --others --exclude-standard
}

# nearest prints the closest folder above a file, short of the top, that holds a file whose name fits the pattern.
nearest() {
	dir=$1
	while [ "$dir" != "${dir%/*}" ]; do
		dir=${dir%/*}
		if [ -d "$dir" ] && [ -n "$(find "$dir" -maxdepth 1 -name "$2")" ]; then
			echo "./$dir"
			return
		fi
	done
}

# package_of prints the package of the main module that a file belongs to, if any.
# Markdown belongs to the manual's tests.
package_of() {
	case $1 in
	*.md) echo ./internal/testing/manual ;;
	*) [ -n "$(nearest "$1" go.mod)" ] || nearest "$1" '*.go' ;;
	esac
}

check_format() {
	unformatted=$(gofmt -l "$@") || return
	[ -z "$unformatted" ] || {
		echo "$unformatted" | sed 's/^/Run gofmt -w /' >&2
		return 1
	}
}

# step runs one check and goes on if it fails, so that one run shows every fault.
step() {
	name=$1
	shift
	echo "== $name"
	"$@" || failed="$failed, $name"
}

if ! base=$(git rev-parse --quiet --verify "${BASE:-$(default_base)}^{commit}"); then
	echo "Found no commit '${BASE:-main}' to compare with. Name one, as in: make check BASE=HEAD~1" >&2
	exit 2
fi

# Lists hold one entry to a line, so that a file's name may have spaces.
IFS='
'
sources='' packages='' strays='' untested='' failed=''
for file in $(changed_files "$base" | sort -u); do
	case $file in
	*.go) [ ! -f "$file" ] || sources=$sources$file$IFS ;;
	esac
	package=$(package_of "$file")
	if [ -n "$package" ]; then
		packages=$packages$package$IFS
	else
		strays="$strays $file"
	fi
done
packages=$(printf %s "$packages" | sort -u)

echo "Checking what differs from $(git log -1 --format='%h (%s)' "$base")."
[ -z "$sources" ] || step gofmt check_format $sources
if [ -n "$packages" ]; then
	step "go vet" go vet -tags "$tags" $packages
	step golangci-lint "$linter" run --allow-serial-runners $packages
	testable=$(go list -e -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}' $packages)
	untested=$(go list -e -f '{{if not (or .TestGoFiles .XTestGoFiles)}}{{.ImportPath}}{{end}}' $packages)
	[ -z "$testable" ] || step "go test" go test "$@" $testable
else
	echo "No package has changed."
fi

echo "== Not checked"
[ -z "$strays" ] || echo "- Changed files that belong to no package of the main module:$strays"
[ -z "$untested" ] || echo "- Changed packages that have no tests without a build tag:" $untested
echo "- Data races, and other packages that import the changed ones or read their files: make test"
echo "- The protos, generated code, go.mod and the other modules: make lint"
echo "- Tests that need real servers: make e2e and make e2e-node"

if [ -n "$failed" ]; then
	echo "FAILED: ${failed#, }" >&2
	exit 1
fi
