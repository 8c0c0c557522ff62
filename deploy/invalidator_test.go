package deploy_test

import (
	"flag"
	"regexp"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/invalidator"
)

var rendered = flag.String("rendered", "", "also check this file, from the Helm chart")

func TestInvalidatorFiles(t *testing.T) {
	t.Parallel()
	parse := func(text string) *invalidator.Config {
		cfg, err := invalidator.Parse([]byte(text), "/etc/cacheproxy")
		if err != nil {
			t.Fatalf("%v\n%s", err, text)
		}
		return cfg
	}
	if *rendered != "" {
		parse(read(t, *rendered))
	}
	installed := find(t, "systemd/cacheproxy-invalidator.service", `ExecStart=.* invalidator --config (.+)`)
	parse(read(t, "../"+find(t, "../scripts/dist.sh", `(\S+) "\$root`+regexp.QuoteMeta(installed)+`"`)))

	const path = "kubernetes/invalidator.yaml"
	all := documents[manifest](t, path)
	container := all[1].Spec.Template.Spec.Containers[0]
	cfg := parse(all[0].Data[find(t, path, `--config, `+container.Mounts[0].Path+`/(.+)\]`)])
	if port := container.Ports[0]; cfg.Admin != "0.0.0.0:"+port.Number || container.Liveness.HTTPGet.Port != port.Name {
		t.Errorf("the probe does not reach %s", cfg.Admin)
	}
}
