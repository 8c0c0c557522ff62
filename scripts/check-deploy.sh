#!/bin/sh
# Usage: scripts/check-deploy.sh
# Checks the files in deploy/ with the programs that will read them. It starts no
# container: the manifests go to an API server of its own, with no nodes, on
# three loopback ports from PORT.
set -eu
cd "$(dirname "$0")/.."
port=${PORT:-14440}
work=$(mktemp -d)
servers=
# shellcheck disable=SC2086 # a list of words
trap '[ -z "$servers" ] || kill -KILL $servers 2>/dev/null; wait; rm -rf "$work"' EXIT
trap 'exit 1' INT TERM

echo "== Compose"
docker-compose -f deploy/compose/compose.yaml config --quiet

echo "== Prometheus"
promtool check config deploy/prometheus/prometheus.yml

echo "== systemd"
for unit in cacheproxy.service cacheproxy-invalidator.service; do
	# verify wants the program to exist, and only warns about a misspelt setting.
	sed 's|/usr/bin/cacheproxy|/bin/true|' "deploy/systemd/$unit" >"$work/$unit"
	systemd-analyze verify "$work/$unit" >"$work/verify.log" 2>&1 || echo "verify failed" >>"$work/verify.log"
	if [ -s "$work/verify.log" ]; then
		cat "$work/verify.log" >&2
		exit 1
	fi
	systemd-analyze security --offline=true --threshold=20 "$work/$unit" >"$work/security.log" || {
		cat "$work/security.log" >&2
		exit 1
	}
	tail -n 1 "$work/security.log"
done

echo "== Kubernetes"
etcd=http://127.0.0.1:$((port + 1))
etcd --data-dir "$work/etcd" --listen-client-urls "$etcd" --advertise-client-urls "$etcd" \
	--listen-peer-urls "http://127.0.0.1:$((port + 2))" >"$work/etcd.log" 2>&1 &
servers=$!
openssl genrsa -out "$work/accounts.key" 2048 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >"$work/tokens.csv"
kube-apiserver --etcd-servers "$etcd" --bind-address 127.0.0.1 --secure-port "$port" --cert-dir "$work" \
	--advertise-address 127.0.0.1 --endpoint-reconciler-type none --service-cluster-ip-range 192.0.2.0/24 \
	--token-auth-file "$work/tokens.csv" --authorization-mode RBAC --service-account-issuer check-deploy \
	--service-account-key-file "$work/accounts.key" --service-account-signing-key-file "$work/accounts.key" \
	>"$work/apiserver.log" 2>&1 &
servers="$servers $!"

kube() {
	kubectl --kubeconfig /dev/null --cache-dir "$work/cache" --server "https://127.0.0.1:$port" \
		--certificate-authority "$work/apiserver.crt" --token "$token" --warnings-as-errors "$@"
}
tries=0
until kube get --raw /readyz >/dev/null 2>&1; do
	tries=$((tries + 1))
	if [ $tries = 120 ]; then
		tail "$work/etcd.log" "$work/apiserver.log" >&2
		exit 1
	fi
	sleep 1
done
kube create namespace check
kube label namespace check pod-security.kubernetes.io/warn=restricted
kube apply --namespace check --validate=strict -f deploy/kubernetes
