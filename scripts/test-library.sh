#!/bin/sh
# Usage: scripts/test-library.sh
# Builds the example of docs/library.md in a module of its own, and checks what that
# module comes to depend on.
set -eu
cd "$(dirname "$0")/.."
root=$PWD
module=$(go list -m)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' INT TERM

awk '/^```go$/ && !done { inside = 1; next } /^```$/ && inside { inside = 0; done = 1 } inside' docs/library.md >"$work/main.go"
cd "$work"
go mod init example.com/app 2>/dev/null
go mod edit -require="$module@v0.0.0" -replace="$module=$root"
go mod tidy
go build -o /dev/null .

unwanted='spf13|progressbar|tableflip|jackc|go-mysql|pingcap|go.etcd.io/etcd/server|redcon|datadriven|rueidis|redigo'
if grep -E "$unwanted" go.mod; then
	echo "test-library: the application's go.mod has the modules above" >&2
	exit 1
fi
go list -deps . >packages
if grep -E "$unwanted|^testing\$|^$module/(test|internal/(cli|invalidator|daemon/(admin|handover)))" packages; then
	echo "test-library: the application links the packages above" >&2
	exit 1
fi
echo "The application builds, and its go.mod has $(grep -c '// indirect' go.mod) indirect requirements."
