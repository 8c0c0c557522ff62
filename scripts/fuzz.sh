#!/bin/sh
# Usage: scripts/fuzz.sh TIME [PATTERN]
# Runs each fuzz target for a time (30s) or a number of inputs (5000x). PATTERN
# chooses targets by file or name.
set -eu
cd "$(dirname "$0")/.."

# An input that makes a parser hoard memory must fail the run, not the machine.
# shellcheck disable=SC3045 # every sh that we know has -d
ulimit -d $((2 * 1024 * 1024))

all=$(grep -r -o --include='*_test.go' '^func Fuzz[A-Za-z0-9_]*' cmd internal test)
if ! targets=$(echo "$all" | grep -E -e "${2:-.}"); then
	printf 'No fuzz target matches %s. There are:\n%s\n' "${2:-.}" "$all" >&2
	exit 1
fi
echo "$targets" | while IFS=: read -r file declaration; do
	go test -run '^$' -fuzz "^${declaration#func }\$" -fuzztime "$1" -fuzzminimizetime 20x "./$(dirname "$file")"
done
