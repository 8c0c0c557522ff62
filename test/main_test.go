// Package e2e tests the cacheproxy binary from outside, against real servers.
package e2e

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
