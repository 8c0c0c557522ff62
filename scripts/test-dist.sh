#!/bin/sh
# Usage: scripts/test-dist.sh
# Installs cacheproxy outside the checkout, from the .deb and from a clone of the
# last commit, and runs the demo and serve from each. Changes nothing on the system.
set -eu
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' INT TERM

fail() {
	echo "test-dist: $*" >&2
	exit 1
}

# The tests start the program in an empty directory of its own.
demo_and_serve() {
	for name in TestDemoLinesWorkAsPrinted TestRestartRefusesNoConnection; do
		CACHEPROXY_BINARY=$1 "$work/e2e.test" -test.v -test.run "^$name\$" >"$work/log" 2>&1 || true
		grep -e "--- PASS: $name " "$work/log" || fail "$name did not pass with $1: $(cat "$work/log")"
	done
}

go test -c -o "$work/e2e.test" ./test
arch=$(go env GOHOSTARCH)

echo "== The .deb and the archive"
VERSION=v1.2.3-rc1 scripts/dist.sh "$work/dist" "linux/$arch"
(cd "$work/dist" && sha256sum --check SHA256SUMS)
deb=$work/dist/cacheproxy_1.2.3~rc1_$arch.deb
dpkg-deb --extract "$deb" "$work/root"
program=$work/root$(sed -n 's/^ExecStart=\([^ ]*\).*/\1/p' "$work/root/lib/systemd/system/cacheproxy.service")
[ "$("$program" version)" = "cacheproxy version $(dpkg-deb --field "$deb" Version)" ] || fail "the program's version is not the package's"
if ldd "$program" >/dev/null 2>&1; then fail "the program is not static"; fi
"$program" check "$work/root/etc/cacheproxy/routing.yaml"
[ -f "$work/root/usr/share/doc/cacheproxy/schemas/routing.schema.json" ] || fail "the manual links to schemas/, which the package lacks"
tar -xzf "$work"/dist/*.tar.gz -C "$work"
cmp "$work/cacheproxy_1.2.3~rc1_linux_$arch/cacheproxy" "$program"
demo_and_serve "$program"

echo "== A clone"
git clone --quiet "file://$PWD" "$work/clone"
# -trimpath lets this build reuse the one above.
GOFLAGS="${GOFLAGS:-} -trimpath" make -C "$work/clone" install PREFIX="$work/prefix"
rm -rf "$work/clone"
demo_and_serve "$work/prefix/bin/cacheproxy"
