GOLANGCI_LINT_VERSION := 2.12.2
GOLANGCI_LINT ?= .tools/golangci-lint-$(GOLANGCI_LINT_VERSION)/bin/golangci-lint
FUZZTIME ?= 30s
PREFIX ?= /usr/local
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64

# The servers that test-clients, test-redis8 and test-valkey run on. Debian has neither Redis 8 nor Valkey 9.
CONDA_SERVERS := $(CURDIR)/.tools/redis8/bin/redis-server $(CURDIR)/.tools/valkey/bin/valkey-server
REDIS_SERVERS ?= redis-server $(if $(shell command -v micromamba),$(CONDA_SERVERS))
NODE_CLIENTS := test/clients/testdata

# scripts/install.sh puts Go in .tools when the system's is too old, and Debian
# keeps nutcracker in /usr/sbin.
export PATH := $(CURDIR)/.tools/go/bin:$(PATH):/usr/sbin:$(CURDIR)/.tools/conda/bin

.PHONY: build demo test test-servers test-binary test-redis8 test-valkey test-mysql test-clients test-monitoring test-upgrade docs lint linter bench fuzz cross clean

build:
	@scripts/install.sh go
	CGO_ENABLED=0 go build -o bin/cacheproxy ./cmd/cacheproxy

demo: build
	@scripts/install.sh redis-server redis-cli redis-benchmark memcached etcd etcdctl curl
	@exec bin/cacheproxy demo $(ARGS)

# -count=1 because Go's test cache cannot see that test/ runs the binary. -exec gives
# the tests the usual garbage collector, and saves each process a second's sleep at exit.
GO_TEST := scripts/race.sh go test -count=1 -vet=off -exec 'env -u GOGC -u GOMEMLIMIT GORACE=atexit_sleep_ms=0'
RACE_BINARY := $(CURDIR)/bin/cacheproxy-race

# Most tests wait on servers, so more run at once than a small machine has cores.
# The two longest packages go first, so that the others fill their waits.
test:
	@scripts/install.sh go cc
	@$(MAKE) --no-print-directory -j2 test-servers test-binary
	CACHEPROXY_BINARY="$${CACHEPROXY_BINARY:-$(RACE_BINARY)}" $(GO_TEST) -parallel 6 -timeout 30m ./test ./test/simulation ./...
	$(GO_TEST) -tags portable ./internal/platform/netloop

test-servers:
	@scripts/install.sh redis-server redis-cli redis-benchmark memcached etcd etcdctl curl nutcracker memccapable postgres mariadbd

test-binary:
	scripts/race.sh go build -buildvcs=false -ldflags=-w -o $(RACE_BINARY) ./cmd/cacheproxy

# The suite takes the first redis-server and memcached on the PATH.
test-redis8: $(CURDIR)/.tools/redis8/bin/redis-server
test-valkey: $(CURDIR)/.tools/valkey/bin/valkey-server
test-redis8 test-valkey:
	PATH="$(<D):$$PATH" $(MAKE) test

# Debian has MariaDB, but not MySQL.
test-mysql: $(CURDIR)/.tools/mysql/bin/mysqld
	@scripts/install.sh go redis-server memcached
	PATH="$(<D):$$PATH" go test -count=1 ./test/invalidator -run TestMySQL -mysql mysql

$(CURDIR)/.tools/mysql/bin/mysqld:
	micromamba create -q -y -p $(CURDIR)/.tools/mysql -c conda-forge mysql-server

# -p 1 because both packages write to docs/commands.md.
docs:
	@scripts/install.sh go
	UPDATE_DOCS=1 go test -p 1 -count=1 -run TestManual ./internal/protocol/... ./internal/platform/stats ./schemas

test-clients: $(filter $(CONDA_SERVERS),$(REDIS_SERVERS)) $(NODE_CLIENTS)/node_modules/.package-lock.json
	@scripts/install.sh go cc redis-server redis-cli redis-benchmark memcached memccapable etcd \
		python3-redis python3-celery python3-django python3-django-redis python3-pymemcache python3-pylibmc \
		ruby ruby-redis php php-redis php-memcached python3-binary-memcached ruby-dalli
	CACHEPROXY_REDIS_SERVERS='$(strip $(REDIS_SERVERS))' \
		go test -tags clients -count=1 -run '^TestStock' $(ARGS) ./test ./test/clients

$(NODE_CLIENTS)/node_modules/.package-lock.json: $(NODE_CLIENTS)/package-lock.json
	@scripts/install.sh node npm
	cd $(NODE_CLIENTS) && npm ci --ignore-scripts --omit=optional --no-audit --no-fund

$(CURDIR)/.tools/redis8/bin/redis-server:
	micromamba create -q -y -p $(CURDIR)/.tools/redis8 -c conda-forge redis-server=8

$(CURDIR)/.tools/valkey/bin/valkey-server:
	micromamba create -q -y -p $(CURDIR)/.tools/valkey -c conda-forge valkey-server=9

test-monitoring:
	@scripts/install.sh go redis-server memcached etcd prometheus chromium
	go test -tags monitoring -count=1 $(ARGS) ./test/monitoring

# Builds the previous release from the git history, which takes minutes the first time.
test-upgrade:
	@scripts/install.sh go cc git redis-server memcached etcd
	$(GO_TEST) -tags upgrade -timeout 30m $(ARGS) ./test/upgrade

# race.sh reuses what make test has compiled.
lint: linter
	@scripts/install.sh go cc
	scripts/race.sh $(GOLANGCI_LINT) run ./...
	scripts/race.sh go vet -tags clients,monitoring,upgrade ./...

linter: $(GOLANGCI_LINT)

# Building it takes minutes, so conda-forge's build is preferred.
$(GOLANGCI_LINT):
	@scripts/install.sh go
	micromamba create -q -y -p $(abspath $(@D)/..) -c conda-forge golangci-lint=$(GOLANGCI_LINT_VERSION) 2>/dev/null || \
		GOBIN=$(abspath $(@D)) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)

bench:
	@scripts/install.sh go redis-server memcached nutcracker
	go run ./test/bench $(ARGS)

fuzz:
	@scripts/install.sh go redis-server memcached
	scripts/fuzz.sh $(FUZZTIME) '$(TARGETS)'

# Only checks that the code compiles and links, so optimising would waste time.
cross:
	@scripts/install.sh go
	GOOS=darwin GOARCH=arm64 CGO_ENABLED=0 go build -gcflags='all=-N -l' -o /dev/null ./cmd/cacheproxy
	GOOS=linux GOARCH=arm64 CGO_ENABLED=0 go build -gcflags='all=-N -l' -o /dev/null ./cmd/cacheproxy

.PHONY: chaos soak bench-fleet bench-invalidator

SEED ?= 1
DURATION ?= 5m
PROTOCOL ?= redis,memcached,replicated

chaos:
	@scripts/install.sh go redis-server memcached etcd
	go test ./test/chaos -v -count=1 -timeout 0 -run 'TestChaos$$' -seed $(SEED) -duration $(DURATION) -protocol $(PROTOCOL) $(ARGS)

soak:
	@scripts/install.sh go redis-server memcached etcd
	go test ./test -v -count=1 -timeout 0 -run 'TestSoak$$' -soak $(DURATION)

bench-fleet:
	@scripts/install.sh go etcd redis-server
	go run ./test/fleetbench $(ARGS)

bench-invalidator: build
	@scripts/install.sh redis-server postgres mariadbd
	go run ./test/invalidatorbench -binary bin/cacheproxy $(ARGS)

.PHONY: install dist test-dist check-deploy

install: build
	install -d "$(DESTDIR)$(PREFIX)/bin"
	install bin/cacheproxy "$(DESTDIR)$(PREFIX)/bin"

dist:
	@scripts/install.sh go git dpkg-deb
	scripts/dist.sh dist $(PLATFORMS)

test-dist:
	@scripts/install.sh go git dpkg-deb redis-server redis-cli redis-benchmark memcached etcd etcdctl curl
	scripts/test-library.sh
	scripts/test-dist.sh

check-deploy:
	@scripts/install.sh go helm docker-compose kubectl kube-apiserver etcd openssl promtool systemd-analyze
	scripts/check-deploy.sh

clean:
	rm -rf bin dist .tools $(NODE_CLIENTS)/node_modules
