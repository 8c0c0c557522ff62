// Package mcrouter converts mcrouter's configuration into files that find every key
// on the server where mcrouter has it.
//
// mcrouter's routes combine freely, and a pool here does one of a few things. So a
// tree of routes is first reduced to where each operation goes (routes.go, flow.go).
// If the operations agree on where a key is (copies.go), that becomes a pool (target.go).
// If they do not, or any key of the file is not understood (settings.go), it is refused.
package mcrouter

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/cli/importer"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

const routingHeader = "# Converted from mcrouter. Under ch3 and crc32, keys are placed by the salt and by the servers' order.\n" +
	"# While any mcrouter writes to these servers, change neither, and do not set hot_keys.mode to copy.\n"

// generalNotes has the differences that the file does not show.
var generalNotes = []string{
	"hot-key copying is off (hot_keys.mode: detect), since writes through mcrouter would leave copies stale",
	"mcrouter's flags are not in the file: if it runs with --server-timeout, set each pool's timeout; " +
		"if with --big-value-split-threshold, the values that it split cannot be read, so turn that off and let them expire first",
	"a failed read is an error, unless you set on_read_error: miss; " + noDeleteLog,
	noLeases + ". metaget and the __mcrouter__ keys are gone too, and stats has other fields",
	importer.ItemSizeNote,
}

// Options stand for mcrouter's command line.
type Options struct {
	Listen, Admin string
	// RoutePrefix, if set, picks one of the file's routes.
	RoutePrefix string
}

var routePrefix = regexp.MustCompile(`^/[!-)+-.0-~]{1,100}/[!-)+-.0-~]{1,100}/$`) // neither part has a star or a slash

// Check names the flag that is wrong.
func (o Options) Check() error {
	if o.RoutePrefix != "" && !routePrefix.MatchString(o.RoutePrefix) {
		return errors.New("--route-prefix must be of the form /region/cluster/")
	}
	if network, _ := routing.SplitAddress(o.Listen); network == "unix" {
		return nil
	} else if _, _, err := routing.ParseHostPort(o.Listen); err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	return nil
}

type converter struct {
	options        Options
	remarks, steps []*yamlfile.Error

	// What the file names, and what has been made of it so far.
	poolSources, handles map[string]*value
	used                 map[*value]bool
	pools                map[string]*sourcePool
	shardSets            map[string]*shardSet
	known                map[*value][]*route
	depth, reach         int

	routingPrefixes []string
	document        importer.Document[pool]
	order           []string // of the document's pools
	origins         map[string]flow
	converted       map[*route]string
}

func (c *converter) note(at *value, format string, args ...any) {
	c.remarks = append(c.remarks, at.remark(format, args...))
}

func (c *converter) step(at *value, format string, args ...any) {
	c.steps = append(c.steps, at.remark(format, args...))
}

// Convert reads mcrouter's JSON. It contacts no server and looks up no name.
func Convert(source []byte, options Options) (*importer.Conversion, error) {
	root, err := parse(source)
	if err != nil {
		return nil, err
	}
	c := &converter{
		options: options, poolSources: map[string]*value{}, handles: map[string]*value{}, used: map[*value]bool{},
		pools: map[string]*sourcePool{}, shardSets: map[string]*shardSet{}, known: map[*value][]*route{},
		document: importer.Document[pool]{Pools: map[string]pool{}}, origins: map[string]flow{}, converted: map[*route]string{},
	}
	if err := c.readNames(root); err != nil {
		return nil, err
	}
	at, err := c.chooseRoute(root)
	if err != nil {
		return nil, err
	}
	home, err := c.convertPrefixes(at)
	if err != nil {
		return nil, err
	}
	if err := c.checkDocument(at); err != nil {
		return nil, err
	}
	for _, v := range slices.Concat(root.get("pools").list(), root.get("named_handles").list()) {
		if !c.used[v] && !c.used[c.handles[v.key]] {
			c.note(v, "left out, as no converted route uses it")
		}
	}
	files, err := c.document.Files(routingHeader, importer.Process{
		Admin: options.Admin, RoutingFile: importer.RoutingFile,
		Listeners: []importer.Listener{{Protocol: protocol.Memcached, Address: options.Listen, Pool: home}},
	})
	listens := "the proxy listens on " + options.Listen + "; the file does not say where mcrouter does, so pass --listen if that is elsewhere"
	return &importer.Conversion{Files: files, Notes: slices.Concat(importer.Lines(c.remarks), generalNotes, []string{listens}), Steps: importer.Lines(c.steps)}, err
}

func (c *converter) readNames(root *value) error {
	pools, handles := root.get("pools"), root.get("named_handles")
	if err := cmp.Or(c.vet(root, "the file", topSettings), pools.expect(anObject)); err != nil {
		return err
	}
	for _, p := range pools.list() {
		c.poolSources[p.key] = p
	}
	if handles.is(anObject) {
		for _, handle := range handles.items {
			c.handles[handle.key] = handle
		}
	} else if err := handles.expect(anArray); err != nil {
		return err
	}
	return cmp.Or(c.findNames(handles), c.findNames(root.get("route")), c.findNames(root.get("routes")))
}

// convertPrefixes converts a whole route, and returns the pool that clients enter by.
func (c *converter) convertPrefixes(at *value) (home string, err error) {
	if kind := at.get("type"); !kind.is(aString) || kind.text != "PrefixSelectorRoute" {
		return c.convertRoute(at)
	}
	policies, wildcard := at.get("policies"), at.get("wildcard")
	if err := cmp.Or(c.vet(at, "PrefixSelectorRoute", prefixSettings), policies.expect(anObject)); err != nil {
		return "", err
	}
	if everything := policies.get(""); everything != nil && wildcard != nil {
		c.note(wildcard, "left out, as the policy for the empty prefix takes all its keys")
	}
	usual := cmp.Or(policies.get(""), wildcard)
	if usual == nil && len(policies.list()) == 0 {
		return "", at.errorf("PrefixSelectorRoute needs policies or a wildcard")
	} else if usual == nil {
		usual = policies.items[0]
		c.note(at, "PrefixSelectorRoute has no wildcard, so mcrouter fails the keys that match no prefix; now they go where %s does", quote(usual.key))
	}
	if home, err = c.convertRoute(usual); err != nil {
		return "", err
	}
	targets := map[string]string{}
	for _, policy := range policies.list() {
		if strings.Contains(policy.key, string(placement.HashStop)) {
			return "", policy.errorf("PrefixSelectorRoute cannot be converted: mcrouter never matches a prefix that has a hash stop; remove it")
		} else if targets[policy.key], err = c.convertRoute(policy); err != nil {
			return "", err
		}
	}
	c.linkPrefixes(home, targets)
	return home, nil
}

// linkPrefixes gives the home pool the prefixes that make a difference.
func (c *converter) linkPrefixes(home string, targets map[string]string) {
	p, twin := c.document.Pools[home], ""
	prefixes := map[string]string{}
	for _, prefix := range slices.Sorted(maps.Keys(targets)) {
		target, otherwise := targets[prefix], home
		for n := range len(prefix) {
			otherwise = cmp.Or(targets[prefix[:n]], otherwise)
		}
		if target == otherwise {
			continue
		}
		if target == home { // a pool cannot lead to itself
			if twin == "" {
				twin = c.addNew(home, p, c.origins[home])
			}
			target = twin
		}
		if prefixes[prefix] = target; p.RoutingPrefixes == nil { // or the pool sees to this
			for _, alias := range c.routingPrefixes {
				prefixes[alias+prefix] = target
			}
		}
	}
	p.Prefixes = prefixes
	c.document.Pools[home] = p
}
