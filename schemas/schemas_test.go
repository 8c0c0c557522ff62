// Package schemas holds the JSON Schemas that editors use. make docs writes them.
package schemas

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v3"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/invalidator"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const processSchema, routingSchema, invalidatorSchema = "cacheproxy.schema.json", "routing.schema.json", "invalidator.schema.json"

func TestManualSchemasAreCurrent(t *testing.T) {
	for path, schema := range map[string]*yamlfile.Schema{processSchema: config.Schema(), routingSchema: routing.Schema(), invalidatorSchema: invalidator.Schema()} {
		var want strings.Builder
		err := terminal.JSON(&want, schema, "  ")
		if err == nil && os.Getenv("UPDATE_DOCS") != "" {
			err = os.WriteFile(path, []byte(want.String()), 0o644)
		}
		if got, _ := os.ReadFile(path); err != nil || string(got) != want.String() {
			t.Errorf("%s is stale: run make docs (error: %v)", path, err)
		}
	}
}

func validate(t *testing.T, path, document string) error {
	t.Helper()
	schema, err := jsonschema.NewCompiler().Compile(path)
	if err != nil {
		t.Fatal(err)
	}
	var value any
	if err := yaml.Unmarshal([]byte(document), &value); err != nil {
		t.Fatal(err)
	}
	return schema.Validate(value)
}

func TestSchemasAcceptEverySample(t *testing.T) {
	paths, _ := filepath.Glob("../configs/*")
	if len(paths) == 0 {
		t.Fatal("no samples")
	}
	for _, path := range paths {
		schema := processSchema
		if strings.HasPrefix(filepath.Base(path), "routing") {
			schema = routingSchema
		} else if filepath.Base(path) == "invalidator.yaml" {
			schema = invalidatorSchema
		}
		document, err := os.ReadFile(path)
		if err == nil {
			err = validate(t, schema, string(document))
		}
		if err != nil {
			t.Errorf("%s: %v", path, err)
		}
	}
}

func TestSchemaAndParserAgree(t *testing.T) {
	for setting, valid := range map[string]bool{
		"timeout: 1m30s": true, "timeout: null": true, `database: "3"`: true, "near_cache: {max_size: 1.5GiB}": true,
		"auth: {password_env: A}": true, "placement: jump": true,
		"timeuot: 1s": false, "timeout: 5": false, "database: -1": false, "near_cache: {max_size: big}": false,
		"auth: null": false, "placement: round": false, "failover: {ttl: 5s}": false, "prefixes: [a]": false,
	} {
		document := "pools: {p: {protocol: redis, servers: [{address: 'a:1'}], " + setting + "}}"
		_, parsed := routing.Parse([]byte(document))
		if checked := validate(t, routingSchema, document); (parsed == nil) != valid || (checked == nil) != valid {
			t.Errorf("%s: the parser says %v, and the schema %v", setting, parsed, checked)
		}
	}
}
