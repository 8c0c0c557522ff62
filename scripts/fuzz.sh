#!/bin/sh
# Usage: scripts/fuzz.sh TIME
# Runs each fuzz target for a time (30s) or a number of inputs (5000x).
set -eu
cd "$(dirname "$0")/.."

targets=$(grep -r -o --include='*_test.go' '^func Fuzz[A-Za-z0-9_]*' cmd internal test)
echo "$targets" | while IFS=: read -r file declaration; do
	go test -run '^$' -fuzz "^${declaration#func }\$" -fuzztime "$1" "./$(dirname "$file")"
done
