#!/bin/sh
# Usage: scripts/race.sh COMMAND...
# Runs a command with Go set to build as `make test` does: with the race detector,
# and for a short compile time. So the tests, the binary that they start and the
# linters share one compilation.
set -eu

GOFLAGS="$(go env GOFLAGS) -race -gcflags=all=-dwarf=false"

# The detector watches this module and the standard library, but not the packages
# below. With intrinsics off their atomics still reach it, so it sees the same order
# of events and reports no false race.
unwatched='-dwarf=false -race=false -d=ssa/intrinsics/off'
GOFLAGS="$GOFLAGS '-gcflags=regexp/...=$unwatched'"

# Large libraries are not optimised either. None that the request path calls belongs
# here, because tests count its allocations.
for library in github.com/redis github.com/prometheus github.com/spf13 github.com/rivo go.etcd.io \
	go.uber.org go.yaml.in golang.org/x/net golang.org/x/text google.golang.org \
	github.com/jackc github.com/go-mysql-org github.com/pingcap github.com/goccy github.com/klauspost github.com/shopspring filippo.io; do
	GOFLAGS="$GOFLAGS '-gcflags=$library/...=$unwatched -N -l'"
done

# The compiler and the linters spend a quarter of their time collecting garbage.
exec env GOFLAGS="$GOFLAGS" CGO_ENABLED=1 GOGC=800 GOMEMLIMIT=4GiB "$@"
