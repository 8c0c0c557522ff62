GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT ?= .tools/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
FUZZTIME ?= 30s
PREFIX ?= /usr/local
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64

# scripts/install.sh puts Go in .tools when the system's is too old, and Debian
# keeps nutcracker in /usr/sbin.
export PATH := $(CURDIR)/.tools/go/bin:$(PATH):/usr/sbin:$(CURDIR)/.tools/conda/bin

.PHONY: build demo test docs lint bench fuzz cross clean

build:
	@scripts/install.sh go
	CGO_ENABLED=0 go build -o bin/cacheproxy ./cmd/cacheproxy

demo: build
	@scripts/install.sh redis-server redis-cli redis-benchmark memcached etcdctl curl
	@exec bin/cacheproxy demo $(ARGS)

# -count=1 because Go's test cache cannot see that test/ runs the binary.
test:
	@scripts/install.sh go cc redis-server redis-cli redis-benchmark memcached etcd etcdctl curl nutcracker memccapable
	go test -race -count=1 ./...

# -p 1 because both packages write to docs/commands.md.
docs:
	UPDATE_DOCS=1 go test -p 1 -count=1 -run TestManual ./internal/protocol/... ./schemas

lint: $(GOLANGCI_LINT)
	go vet ./...
	$(GOLANGCI_LINT) run ./...

$(GOLANGCI_LINT):
	GOBIN=$(abspath $(@D)) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

bench:
	@scripts/install.sh go redis-server memcached nutcracker
	go run ./test/bench $(ARGS)

fuzz:
	scripts/fuzz.sh $(FUZZTIME)

# Only checks that the code compiles and links, so optimising would waste time.
cross:
	GOOS=darwin GOARCH=arm64 CGO_ENABLED=0 go build -gcflags='all=-N -l' -o /dev/null ./cmd/cacheproxy
	GOOS=linux GOARCH=arm64 CGO_ENABLED=0 go build -gcflags='all=-N -l' -o /dev/null ./cmd/cacheproxy

.PHONY: chaos soak bench-fleet

SEED ?= 1
DURATION ?= 5m
PROTOCOL ?= redis,memcached

chaos:
	@scripts/install.sh go redis-server memcached etcd
	go test ./test/chaos -v -count=1 -timeout 0 -run 'TestChaos$$' -seed $(SEED) -duration $(DURATION) -protocol $(PROTOCOL) $(ARGS)

soak:
	@scripts/install.sh go redis-server memcached etcd
	go test ./test -v -count=1 -timeout 0 -run 'TestSoak$$' -soak $(DURATION)

bench-fleet:
	@scripts/install.sh go etcd
	go run ./test/fleetbench $(ARGS)

.PHONY: install dist test-dist check-deploy

install: build
	install -d "$(DESTDIR)$(PREFIX)/bin"
	install bin/cacheproxy "$(DESTDIR)$(PREFIX)/bin"

dist:
	@scripts/install.sh go git dpkg-deb
	scripts/dist.sh dist $(PLATFORMS)

test-dist:
	@scripts/install.sh go git dpkg-deb redis-server redis-cli redis-benchmark memcached etcd etcdctl curl
	scripts/test-dist.sh

check-deploy:
	@scripts/install.sh docker-compose kubectl kube-apiserver etcd openssl promtool systemd-analyze
	scripts/check-deploy.sh

clean:
	rm -rf bin dist .tools
