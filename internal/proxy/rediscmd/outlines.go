package rediscmd

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
)

const scriptSelects = "ERR a script cannot SELECT in a pool with several databases: the proxy would not see its writes there; select the database first"

// scriptObjection returns why a script would get past the pool's databases or namespaces, or "".
func (c *Client) scriptObjection(req *protocol.Request) string {
	v := req.Command.Verb
	runs := v == verb.Eval || v == verb.EvalSHA
	if req.Action != protocol.Special || !runs && v != verb.ScriptLoad && v != verb.FunctionChange {
		return ""
	}
	home := c.Routes().Home
	renames := home.ReachesNamespaces()
	if home.Databases == 1 && !renames {
		return ""
	}
	outline := c.outlineOf(req)
	if outline.Selects && home.Databases > 1 {
		return scriptSelects
	}
	if !renames {
		return ""
	}
	var arguments [][]byte
	if runs {
		arguments = req.Args[3+len(req.Keys):]
	}
	for spelled := range outline.Names {
		if name := spelled.With(req.Keys, arguments); name != nil && home.NamespaceOf(name) != nil {
			return fmt.Sprintf("ERR a script must get a key in a namespace whole from KEYS, or the proxy cannot rename it; this one names a key like %.64q", name)
		}
	}
	return ""
}

// outlineOf is empty for a digest that this proxy does not know. The one that loaded the
// script has read it.
func (c *Client) outlineOf(req *protocol.Request) resp.Outline {
	source := req.Args[len(req.Args)-1]
	switch req.Command.Verb {
	case verb.EvalSHA:
		if known := c.knownScript(req.Args[1]); known != nil {
			return known.outline()
		}
		return resp.Outline{}
	case verb.Eval:
		source = req.Args[1]
	}
	if known, _ := c.shared.scripts.all().GetIfPresent(c.scriptKeyOf(source)); known != nil {
		return known.outline()
	}
	return resp.OutlineOf(source)
}
