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

echo "== Helm"
full=deploy/helm/examples/full.yaml
# Helm remarks on each link that it follows.
chart() {
	helm "$@" 2>"$work/helm.log" || {
		cat "$work/helm.log" >&2
		exit 1
	}
}
chart lint --strict --quiet deploy/helm
chart lint --strict --quiet deploy/helm --values $full
for bad in replica=2 config.admin=:1 invalidator.enabled=true; do
	if helm template bad deploy/helm --set $bad >"$work/bad.log" 2>&1 || ! grep -q schema "$work/bad.log"; then
		echo "the chart's schema does not refuse $bad" >&2
		exit 1
	fi
done
# These stand in for the Prometheus Operator's definitions, and take any spec.
for kind in ServiceMonitor PrometheusRule; do
	plural=$(echo "${kind}s" | tr '[:upper:]' '[:lower:]')
	kube apply -f - <<-END
		{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
		"metadata": {"name": "$plural.monitoring.coreos.com"},
		"spec": {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": "$kind", "plural": "$plural"},
		"versions": [{"name": "v1", "served": true, "storage": true,
		"schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}
	END
	kube wait --for condition=established "crd/$plural.monitoring.coreos.com"
done
rm -rf "$work/cache"

# From the package, which must hold what the links lead to.
chart package deploy/helm --destination "$work/chart"
release() {
	chart template --namespace check "$@" "$work"/chart/*.tgz >"$work/release.yaml"
	kube apply --namespace check --validate=strict -f "$work/release.yaml"
}
# stored KIND/NAME FIELD FILE
stored() { kube get --namespace check "$1" --output "jsonpath={$2}" >"$work/$3"; }
go build -o "$work/cacheproxy" ./cmd/cacheproxy
check_release() {
	stored "configmap/$1-cacheproxy" '.data.cacheproxy\.yaml' cacheproxy.yaml
	stored "configmap/$1-cacheproxy-routing" '.data.routing\.yaml' routing.yaml
	"$work/cacheproxy" check --config "$work/cacheproxy.yaml" "$work/routing.yaml"
}
release plain
release plain --set-file routing=deploy/compose/routing.yaml
check_release plain
cmp "$work/routing.yaml" deploy/compose/routing.yaml
release full --values $full
release full --values $full --set image.tag=next >/dev/null # an upgrade may edit nothing immutable
check_release full
stored configmap/full-cacheproxy-invalidator '.data.invalidator\.yaml' invalidator.yaml
go test -count=1 -run TestInvalidatorFiles ./deploy -rendered "$work/invalidator.yaml"
stored prometheusrule/full-cacheproxy .spec rules.json
promtool check rules "$work/rules.json"
stored configmap/full-cacheproxy-dashboard '.data.cacheproxy\.json' dashboard.json
cmp "$work/dashboard.json" deploy/grafana/dashboard.json
