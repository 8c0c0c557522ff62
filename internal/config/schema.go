package config

import "github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"

// Schema describes the process file to editors.
func Schema() *yamlfile.Schema { return yamlfile.SchemaOf[Config]("cacheproxy process file") }
