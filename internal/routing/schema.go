package routing

import "github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"

// Schema describes the routing document to editors.
func Schema() *yamlfile.Schema { return yamlfile.SchemaOf[documentSpec]("cacheproxy routing document") }
