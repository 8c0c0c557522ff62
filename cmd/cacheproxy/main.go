// Command cacheproxy is a routing proxy for Redis and memcached.
package main

import (
	"os"

	"github.com/cacheproxy/cacheproxy/internal/cli"
)

// version is set by the linker for a release.
var version string

func main() { os.Exit(cli.Run(version)) }
