#!/bin/sh
# Usage: scripts/install.sh PROGRAM...
# Installs those of the programs that are missing, from Debian's packages.
# Elsewhere it says what to install. A few come from conda-forge instead. A
# Python, Ruby or PHP library goes by the name of its Debian package.
set -eu
cd "$(dirname "$0")/.."

have() {
	case $1 in
	python3-binary-memcached) /usr/bin/python3 -c 'import bmemcached' ;;
	python3-*) /usr/bin/python3 -c "import $(echo "${1#python3-}" | tr - _)" ;;
	ruby-*) ruby -r "${1#ruby-}" -e '' ;;
	php-*) php --ri "${1#php-}" ;;
	postgres) command -v postgres || ls /usr/lib/postgresql/*/bin/postgres ;;
	*) command -v "$1" ;;
	esac >/dev/null 2>&1
}

as_root() {
	if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

debian_packages() {
	case $1 in
	go) echo golang-go ca-certificates ;;
	dpkg-deb) echo dpkg ;;
	systemd-analyze) echo systemd ;;
	promtool) echo prometheus ;;
	cc) echo gcc libc6-dev ;; # the race detector needs cgo
	redis-cli | redis-benchmark) echo redis-tools ;;
	etcd) echo etcd-server ;;
	etcdctl) echo etcd-client ;;
	memccapable) echo libmemcached-tools ;;
	postgres) echo postgresql ;;
	mariadbd) echo mariadb-server-core mariadb-client-core ;; # these have no service
	node) echo nodejs ;;
	php) echo php-cli ;;
	*) echo "$1" ;;
	esac
}

brew_formula() {
	case $1 in
	dpkg-deb) echo dpkg ;;
	redis-*) echo redis ;;
	etcdctl) echo etcd ;;
	cc) echo llvm ;;
	memccapable) echo libmemcached ;;
	postgres) echo postgresql ;;
	mariadbd) echo mariadb ;;
	npm) echo node ;;
	*) echo "$1" ;;
	esac
}

# Debian starts a server when it installs one, and again at every boot. Only the
# programs are wanted here, and etcd's service would take the demo's port.
turn_off_service() {
	case $1 in
	postgres) turn_off_service postgresql ;;
	postgresql | redis-server | memcached | etcd | nutcracker)
		as_root service "$1" stop >/dev/null 2>&1 &&
			as_root update-rc.d "$1" disable >/dev/null 2>&1 ||
			echo "note: could not turn off the $1 service, which cacheproxy does not need" >&2
		;;
	esac
}

install_programs() {
	if ! have apt-get; then
		echo "Missing: $*" >&2
		case " $*" in
		*" python3-"* | *" ruby-"* | *" php-"*) echo "These are the names of Debian's packages." >&2 ;;
		*) echo "On macOS: brew install $(for program; do brew_formula "$program"; done | sort -u | xargs)" >&2 ;;
		esac
		exit 1
	fi
	packages=$(for program; do debian_packages "$program"; done | sort -u | xargs)
	if [ "$(id -u)" != 0 ] && ! have sudo; then
		echo "Missing: $*. As root, run: apt-get install $packages" >&2
		exit 1
	fi
	echo "Installing $packages"
	as_root apt-get update -qq || echo "note: going on with the package lists at hand" >&2
	# shellcheck disable=SC2086 # a list of words
	as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $packages
	for program; do turn_off_service "$program"; done
}

# Debian has no API server or Helm, and its kubectl and Compose are too old for deploy/.
install_cluster_tools() {
	if ! have micromamba; then
		echo "Missing: docker-compose 2, helm, kubectl or kube-apiserver. Install them, or micromamba to fetch them." >&2
		exit 1
	fi
	echo "Installing docker-compose, helm, kubectl and kube-apiserver into .tools/conda"
	micromamba create -q -y -p "$PWD/.tools/conda" -c conda-forge docker-compose kubernetes-helm kubernetes-client kubernetes-server
}

# From 1.21, Go fetches the toolchain that go.mod names by itself. An older one,
# such as Debian 12's, can still download it as a module, checksum verified.
upgrade_old_go() {
	minor=$(cd / && go version | sed -n 's/.* go1\.\([0-9]*\).*/\1/p')
	[ "${minor:-21}" -lt 21 ] || return 0
	version=$(sed -n 's/^go //p' go.mod)
	echo "Installing Go $version into .tools/go"
	toolchain=$(cd / && echo "golang.org/toolchain@v0.0.1-go$version.$(go env GOHOSTOS)-$(go env GOHOSTARCH)")
	(cd / && go mod download "$toolchain")
	mkdir -p .tools
	rm -rf .tools/go.new
	cp -R "$(cd / && go env GOMODCACHE)/$toolchain" .tools/go.new
	# A module can hold neither executable files nor nested go.mod files.
	chmod -R u+w .tools/go.new
	chmod -R +x .tools/go.new/bin .tools/go.new/pkg/tool
	find .tools/go.new -name _go.mod -exec sh -c 'cp "$1" "${1%_go.mod}go.mod"' sh {} \;
	mv .tools/go.new .tools/go
}

PATH=$PWD/.tools/go/bin:$PATH:/usr/sbin:$PWD/.tools/conda/bin
missing=
for program; do
	case $program in
	docker-compose | helm | kubectl | kube-apiserver) have "$program" || install_cluster_tools ;;
	*) have "$program" || missing="$missing $program" ;;
	esac
done
# shellcheck disable=SC2086 # a list of words
[ -z "$missing" ] || install_programs $missing
case " $* " in *" go "*) upgrade_old_go ;; esac
