#!/bin/sh
# Usage: scripts/dist.sh DIRECTORY OS/ARCH...
# Writes an archive for each platform, a .deb for each Linux one, and SHA256SUMS.
# VERSION overrides the version that git gives. Needs GNU tar.
set -eu
mkdir -p "$1"
out=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")/.."
umask 022

# Versions must sort rightly for dpkg: v1.2.0-rc1 gives 1.2.0~rc1, and the third
# commit after v1.2.0 gives 1.2.0+3.gHASH.
git_version() {
	git describe --tags --match 'v[0-9]*' --dirty=.dirty 2>/dev/null ||
		echo "v0.0.0-$(git rev-list --count HEAD)-g$(git describe --always --exclude '*' --dirty=.dirty)"
}
if [ -z "${VERSION:-}" ] && ! git rev-parse HEAD >/dev/null 2>&1; then
	echo "This is not a git checkout, so say which version it is: make dist VERSION=1.2.0" >&2
	exit 1
fi
version=$(echo "${VERSION:-$(git_version)}" | sed -E 's/^v//; s/-([0-9]+)-g/+\1.g/; s/-/~/g')
if ! echo "$version" | grep -Eqx '[0-9][A-Za-z0-9.+~]*'; then
	echo "The version must look like 1.2.0 or v1.2.0-rc1, not: $version" >&2
	exit 1
fi

# With the commit's time on every file, the same commit gives the same bytes.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH CGO_ENABLED=0
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' INT TERM
mkdir "$work/out"

# The program is static, so it carries its libraries' terms with it.
library_licences() {
	GOOS=$1 GOARCH=$2 go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/cacheproxy >"$work/modules"
	sort -u "$work/modules" | while read -r module directory; do
		find "$directory" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) | sort |
			while read -r file; do
				printf '\n==== %s: %s\n\n' "$module" "${file##*/}"
				cat "$file"
			done
	done
}

make_deb() {
	files=$1 arch=$2 root=$work/deb-$2
	doc=$root/usr/share/doc/cacheproxy
	install -D "$files/cacheproxy" "$root/usr/bin/cacheproxy"
	install -D -m 644 deploy/systemd/cacheproxy.service "$root/lib/systemd/system/cacheproxy.service"
	install -D -m 644 deploy/systemd/cacheproxy-invalidator.service "$root/lib/systemd/system/cacheproxy-invalidator.service"
	install -D -m 644 configs/invalidator.yaml "$root/etc/cacheproxy/invalidator.yaml"
	install -D -m 644 configs/standalone.yaml "$root/etc/cacheproxy/cacheproxy.yaml"
	install -D -m 644 configs/routing.yaml "$root/etc/cacheproxy/routing.yaml"
	install -D -m 644 LICENSE "$doc/copyright"
	(cd "$files" && cp -R README.md CHANGELOG.md CONTRIBUTING.md THIRD_PARTY_LICENSES docs configs deploy schemas "$doc")

	size=$(du -sk --apparent-size "$root" | cut -f1)
	install -D -t "$root/DEBIAN" deploy/debian/postinst deploy/debian/prerm deploy/debian/postrm
	sed "s/@VERSION@/$version/; s/@ARCH@/$arch/; s/@SIZE@/$size/" deploy/debian/control >"$root/DEBIAN/control"
	(cd "$root" && find etc -type f | sort | sed 's|^|/|' >DEBIAN/conffiles)
	(cd "$root" && find lib usr -type f -exec md5sum {} + | sort -k2 >DEBIAN/md5sums)
	dpkg-deb --root-owner-group -Zgzip --build "$root" "$work/out/cacheproxy_${version}_$arch.deb" >/dev/null
}

for platform; do
	os=${platform%/*} arch=${platform#*/}
	name=cacheproxy_${version}_${os}_$arch
	echo "Building $name"
	mkdir "$work/$name"
	GOOS=$os GOARCH=$arch go build -trimpath -ldflags "-s -w -X main.version=$version" -o "$work/$name/cacheproxy" ./cmd/cacheproxy
	library_licences "$os" "$arch" >"$work/$name/THIRD_PARTY_LICENSES"
	tar -c --exclude '*.go' --exclude debian README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs configs deploy schemas | tar -x -C "$work/$name"
	chmod -R u=rwX,go=rX "$work/$name"
	tar -czf "$work/out/$name.tar.gz" -C "$work" --sort=name --mtime="@$SOURCE_DATE_EPOCH" --owner=0 --group=0 --numeric-owner "$name"
	[ "$os" != linux ] || make_deb "$work/$name" "$arch"
done

(cd "$work/out" && sha256sum cacheproxy_* | tee SHA256SUMS)
mv "$work"/out/* "$out"
