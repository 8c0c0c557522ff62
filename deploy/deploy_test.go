// Package deploy_test loads the configs inside the deployment files with the
// real loaders, and checks that the files around them agree.
package deploy_test

import (
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/dustin/go-humanize"
	"go.yaml.in/yaml/v3"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// documents decodes each YAML document of a file.
func documents[T any](t *testing.T, path string) (all []T) {
	t.Helper()
	for decoder := yaml.NewDecoder(strings.NewReader(read(t, path))); ; {
		var one T
		if err := decoder.Decode(&one); errors.Is(err, io.EOF) {
			return all
		} else if err != nil {
			t.Fatalf("%s: %v", path, err)
		}
		all = append(all, one)
	}
}

func find(t *testing.T, path, pattern string) string {
	t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(read(t, path))
	if match == nil {
		t.Fatalf("%s has nothing like %s", path, pattern)
	}
	return match[1]
}

func processFile(t *testing.T, text string) *config.Config {
	t.Helper()
	cfg, err := config.Parse([]byte(text), "/etc/cacheproxy")
	if err != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	return cfg
}

// routingFor loads a routing document, which must have the listeners' pools.
func routingFor(t *testing.T, cfg *config.Config, text string) *routing.Table {
	t.Helper()
	table, err := routing.Parse([]byte(text))
	if err != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	for _, l := range cfg.Listeners {
		if err := plan.CheckNeeds([]plan.Need{{Pool: l.Pool, Protocol: l.Protocol}}, table); err != nil {
			t.Error(err)
		}
	}
	return table
}

// openPorts are those that can be reached from outside a container.
func openPorts(cfg *config.Config) (ports []string) {
	addresses := []string{cfg.Admin}
	for _, l := range cfg.Listeners {
		addresses = append(addresses, l.Address)
	}
	for _, address := range addresses {
		if port, open := strings.CutPrefix(address, "0.0.0.0:"); open {
			ports = append(ports, port)
		}
	}
	return ports
}

func imageConfigPath(t *testing.T) string {
	return find(t, "../Dockerfile", `CMD \["serve", "--config", "(.+)"\]`)
}

// spoolDir is where a memcached reshard lists keys.
const spoolDir = "/tmp"

func TestImageHasASpoolDirectory(t *testing.T) {
	t.Parallel()
	root := find(t, "../Dockerfile", `RUN mkdir -p -m 1777 (\S+)`+spoolDir+`\n`)
	find(t, "../Dockerfile", `(?s)FROM scratch.*(COPY --from=build `+root+`/ /)\n`)
}

func TestCompose(t *testing.T) {
	t.Parallel()
	services := documents[struct {
		Services map[string]struct {
			Volumes, Ports, Tmpfs []string
			Grace                 time.Duration `yaml:"stop_grace_period"`
		}
	}](t, "compose/compose.yaml")[0].Services
	mounts := map[string]string{}
	for name, service := range services {
		for _, volume := range service.Volumes {
			// Docker would mount an empty directory in place of a missing file.
			if parts := strings.Split(volume, ":"); strings.HasPrefix(volume, ".") {
				mounts[parts[1]] = filepath.Join("compose", parts[0])
				if _, err := os.Stat(mounts[parts[1]]); err != nil {
					t.Errorf("%s: %v", name, err)
				}
			}
		}
	}

	cfg := processFile(t, read(t, mounts[imageConfigPath(t)]))
	dialed := slices.Clone(cfg.Etcd.Endpoints)
	for _, pool := range routingFor(t, cfg, read(t, mounts["/routing.yaml"])).Pools {
		for _, server := range pool.Servers {
			dialed = append(dialed, server.Address)
		}
	}
	scraped := find(t, "prometheus/prometheus.yml", `targets: \[(.+)\]`)
	if scraped != strings.Replace(cfg.Admin, "0.0.0.0", "proxy", 1) {
		t.Errorf("Prometheus scrapes %s, but admin is %s", scraped, cfg.Admin)
	}
	for _, address := range append(dialed, find(t, "grafana/provisioning/datasources/prometheus.yaml", `url: http://(.+)`)) {
		host, _, _ := net.SplitHostPort(address)
		if _, found := services[host]; !found {
			t.Errorf("%s is no service", address)
		}
	}
	for _, published := range services["proxy"].Ports {
		if !slices.Contains(openPorts(cfg), published[strings.LastIndex(published, ":")+1:]) {
			t.Errorf("nothing listens behind %s", published)
		}
	}
	if grace := services["proxy"].Grace; grace <= cfg.DrainTimeout {
		t.Errorf("a stop_grace_period of %v cuts the drain short", grace)
	}
	if !slices.Contains(services["proxy"].Tmpfs, spoolDir) {
		t.Errorf("the proxy cannot write to %s", spoolDir)
	}
}

type probe struct {
	HTTPGet struct{ Path, Port string } `yaml:"httpGet"`
}

type container struct {
	Name  string
	Ports []struct {
		Name   string
		Number string `yaml:"containerPort"`
	}
	Liveness  probe `yaml:"livenessProbe"`
	Readiness probe `yaml:"readinessProbe"`
	Lifecycle struct {
		PreStop struct{ Sleep struct{ Seconds int } } `yaml:"preStop"`
	}
	Resources struct{ Limits struct{ Memory string } }
	Mounts    []mount `yaml:"volumeMounts"`
}

type mount struct {
	Name     string
	Path     string `yaml:"mountPath"`
	ReadOnly bool   `yaml:"readOnly"`
}

type volume struct {
	Name     string
	EmptyDir *struct{} `yaml:"emptyDir"`
}

type manifest struct {
	Kind string
	Data map[string]string
	Spec struct {
		Template struct {
			Spec struct {
				Grace          int `yaml:"terminationGracePeriodSeconds"`
				Containers     []container
				InitContainers []container `yaml:"initContainers"`
				Volumes        []volume
			}
		}
	}
}

func TestKubernetes(t *testing.T) {
	t.Parallel()
	for _, path := range []string{"kubernetes/deployment.yaml", "kubernetes/sidecar.yaml"} {
		byKind := map[string]manifest{}
		for _, m := range documents[manifest](t, path) {
			byKind[m.Kind] = m
		}
		pod := byKind["Deployment"].Spec.Template.Spec
		proxy := slices.Concat(pod.InitContainers, pod.Containers)[0]
		name, mounted := strings.CutPrefix(imageConfigPath(t), proxy.Mounts[0].Path+"/")
		if !mounted {
			t.Fatalf("%s: the config is not where the image looks for it", path)
		}
		cfg := processFile(t, byKind["ConfigMap"].Data[name])

		ports := map[string]string{}
		for _, port := range proxy.Ports {
			if ports[port.Name] = port.Number; !slices.Contains(openPorts(cfg), port.Number) {
				t.Errorf("%s: nothing listens on %v", path, port)
			}
		}
		for want, p := range map[string]probe{"/healthz": proxy.Liveness, "/readyz": proxy.Readiness} {
			if p.HTTPGet.Path != want || "0.0.0.0:"+ports[p.HTTPGet.Port] != cfg.Admin {
				t.Errorf("%s: a probe asks %v, want %s on %s", path, p.HTTPGet, want, cfg.Admin)
			}
		}
		if left := time.Duration(pod.Grace-proxy.Lifecycle.PreStop.Sleep.Seconds) * time.Second; left <= cfg.DrainTimeout {
			t.Errorf("%s: the grace period leaves %v to drain", path, left)
		}
		if memory, err := humanize.ParseBytes(proxy.Resources.Limits.Memory); err != nil || memory < 3*uint64(cfg.Limits.ProcessBuffer) {
			t.Errorf("%s: the memory limit is under three times process_buffer (%v)", path, err)
		}
		if !slices.ContainsFunc(pod.Volumes, func(v volume) bool {
			return v.EmptyDir != nil && slices.Contains(proxy.Mounts, mount{Name: v.Name, Path: spoolDir})
		}) {
			t.Errorf("%s: the proxy cannot write to %s", path, spoolDir)
		}
	}
}

func TestPackage(t *testing.T) {
	t.Parallel()
	const unit = "systemd/cacheproxy.service"
	packaged := func(path string) string {
		return read(t, "../"+find(t, "../scripts/dist.sh", `(\S+) "\$root`+regexp.QuoteMeta(path)+`"`))
	}
	cfg := processFile(t, packaged(find(t, unit, `ExecStart=.* --config (.+)`)))
	routingFor(t, cfg, packaged(cfg.RoutingFile))
	if seconds, _ := strconv.Atoi(find(t, unit, `TimeoutStopSec=(.+)`)); time.Duration(seconds)*time.Second <= cfg.DrainTimeout {
		t.Errorf("a TimeoutStopSec of %d cuts the drain short", seconds)
	}
	if find(t, unit, `(?m)^PrivateTmp=(.+)`) != "yes" {
		t.Errorf("under ProtectSystem=strict, the proxy cannot write to %s", spoolDir)
	}
}
