#!/bin/sh
# Usage: check-vulnerabilities.sh GOVULNCHECK PROGRAM...
# Fails if a program links a function with a known vulnerability, or if the database cannot be had.
# VULNDB is the database's URL. By default its source comes as a Go module, so a module proxy is all it takes.
set -eu

govulncheck=$1
shift

if [ -z "${VULNDB:-}" ]; then
	module=golang.org/x/vulndb
	version=$(go -C / list -m -f '{{.Version}}' "$module@latest")
	go -C / mod download "$module@$version"
	VULNDB=file://$(go env GOMODCACHE)/$module@$version/data/osv
	echo "The database is $module@$version, and knows of nothing after the date in that version."
fi

# govulncheck takes an empty folder for a database that knows of nothing.
folder=${VULNDB#file://}
if [ "$folder" != "$VULNDB" ] && [ -z "$(find "$folder/" -name 'GO-*.json' -print -quit)" ]; then
	echo "$folder holds no vulnerability database. Set VULNDB to one, such as https://vuln.go.dev." >&2
	exit 1
fi

status=0
for program; do
	echo "Checking $program"
	"$govulncheck" -db "$VULNDB" -mode binary "$program" || status=1
done
exit $status
