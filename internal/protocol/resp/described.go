package resp

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// maxNameSize is the longest name that a server is asked about.
const maxNameSize = 128

// AppendUnlistedName appends the name under which to ask about an Unlisted request.
// It reports false for what cannot be a command's.
func AppendUnlistedName(dst []byte, req *protocol.Request) (_ []byte, ok bool) {
	name := req.Args[0]
	if len(name) == 0 || len(name) > maxNameSize {
		return dst, false
	}
	for _, char := range name {
		if char <= ' ' || char == '|' { // a server would take a|b for a subcommand
			return dst, false
		}
		dst = append(dst, lowerCase[char])
	}
	return dst, true
}

// AppendDescribe appends the request whose reply has an item for each name, which Describe reads.
func AppendDescribe(dst []byte, names []string) []byte {
	return AppendCommand(dst, append([]string{"COMMAND", "INFO"}, names...)...)
}

// A Description is what servers say of a command that the table lacks. It is immutable.
type Description struct {
	command     protocol.Command
	arity       int
	keys        keyRanges
	refusal     string // why it is not served, if it is not
	subcommands map[string]*Description
	// renames is the table's row, for a command that a server has under another name.
	renames *command
}

const (
	keyless     = "the server names no key for it"
	hidesKeys   = "the server does not say where all its keys are"
	mayBlock    = "it may block a server connection, which clients share"
	disputed    = "the servers disagree about its keys"
	needsItsOwn = "the proxy serves it only under its usual name"
)

// refusedBy has the flags, ACL categories and tips that keep a command from shared servers.
var refusedBy = map[string]string{
	"admin": administers, "@admin": administers, "@dangerous": administers,
	"blocking": mayBlock, "@blocking": mayBlock,
	"pubsub": sharesConnection, "@pubsub": sharesConnection, "@connection": sharesConnection, "@transaction": sharesConnection, "no_multi": sharesConnection,
	"@scripting":               hidesKeys,
	"request_policy:all_nodes": spansPool, "request_policy:all_shards": spansPool, "request_policy:special": spansPool,
}

// The fields of an item of COMMAND INFO. Redis 5 ends after the step, and Redis 6 after the categories.
const (
	nameField = iota
	arityField
	flagsField
	firstKeyField
	lastKeyField
	stepField
	categoriesField
	tipsField
	keySpecsField
	subcommandsField
	infoFields
)

// Describe reads one item of the reply to COMMAND INFO. It returns nil if the server
// has no such command.
func Describe(item Value) *Description { return describe(item, true) }

func describe(item Value, mayNest bool) *Description {
	fields := item.Items()
	if len(fields) <= stepField {
		return nil
	}
	fields = append(fields, make([]Value, infoFields)...)
	var marks []string
	for _, word := range slices.Concat(fields[flagsField].Items(), fields[categoriesField].Items(), fields[tipsField].Items()) {
		marks = append(marks, strings.ToLower(word.Text()))
	}
	// Nothing says whether a command stores or returns its keys' names.
	d := &Description{command: protocol.Command{Name: strings.ToLower(fields[nameField].Text()), Traits: keepsNames}, arity: int(fields[arityField].Int())}
	if !slices.Contains(marks, "readonly") || slices.Contains(marks, "write") {
		d.command.Traits |= write
	}
	for _, mark := range marks {
		d.refusal = cmp.Or(d.refusal, refusedBy[mark])
	}
	if subcommands := fields[subcommandsField].Items(); mayNest && len(subcommands) > 0 {
		d.subcommands = map[string]*Description{}
		for _, item := range subcommands {
			if sub := describe(item, false); sub != nil {
				_, word, _ := strings.Cut(sub.command.Name, "|")
				d.subcommands[word] = sub
			}
		}
	}
	var problem string
	d.keys, problem = keyRangesOf(fields, slices.Contains(marks, "movablekeys"))
	d.refusal = cmp.Or(d.refusal, problem)
	d.command.FindKeys = func(args [][]byte) [][]byte {
		keys, _ := d.keys.find(args)
		return keys
	}
	d.deferToTable()
	return d
}

// deferToTable keeps rename-command from getting round what the table knows. A server
// gives a command's usual name, whatever it was asked.
func (d *Description) deferToTable() {
	name, word, isSubcommand := strings.Cut(d.command.Name, "|")
	row := lookUp([]byte(name))
	if row != nil && row.subcommands != nil && isSubcommand {
		if row.learnsSubcommands() && row.subcommand([]byte(word)) == nil {
			return
		}
		row = cmp.Or(row.subcommand([]byte(word)), row)
	}
	switch {
	case row == nil:
	case row.action != protocol.Forward || row.Verb != 0:
		d.refusal = cmp.Or(d.refusal, needsItsOwn)
	default:
		d.renames = row
		d.command.Traits |= row.Traits & write
	}
}

// learnsSubcommands tells a container of commands on keys from one such as CONFIG.
func (cmd *command) learnsSubcommands() bool {
	return slices.ContainsFunc(cmd.subcommands, func(sub command) bool { return sub.action == protocol.Forward })
}

// Merge returns what holds for the servers of both descriptions. Either may be nil.
func (d *Description) Merge(other *Description) *Description {
	if d == nil || other == nil {
		return cmp.Or(d, other)
	}
	merged := *d
	merged.command.Traits |= other.command.Traits
	merged.refusal = cmp.Or(d.refusal, other.refusal)
	if d.arity != other.arity {
		merged.arity = -1 // each server checks its own
	}
	if d.renames != other.renames || !slices.Equal(d.keys, other.keys) || (d.subcommands == nil) != (other.subcommands == nil) {
		merged.refusal, merged.subcommands = cmp.Or(merged.refusal, disputed), nil
		return &merged
	}
	merged.subcommands = maps.Clone(d.subcommands)
	for word, sub := range other.subcommands {
		merged.subcommands[word] = merged.subcommands[word].Merge(sub)
	}
	return &merged
}

// Classify makes an Unlisted request one to forward, or words its refusal. It reports
// false, and changes nothing, if the command has no such subcommand.
func (d *Description) Classify(req *protocol.Request) bool {
	if d.subcommands != nil && len(req.Args) > 1 {
		if d = d.subcommands[strings.ToLower(excerpt(req.Args[1], maxNameSize+1))]; d == nil {
			return false
		}
	}
	var c Codec // the request may keep its scratch space
	req.Command, req.Unlisted = &d.command, false
	switch {
	case d.refusal != "":
		c.reject(req, unsupported(d.command.Name, d.refusal))
		return true
	case !acceptsArity(d.arity, len(req.Args)) || d.renames != nil && !d.renames.accepts(len(req.Args)):
		c.rejectArity(req)
		return true
	}
	req.Action, req.Reply, req.Rejected = protocol.Forward, nil, false
	if d.renames != nil && d.renames.keys.find != nil { // which refuses some forms, such as SORT by a pattern
		if d.renames.keys.find(&c, req); req.Rejected {
			return true
		}
	}
	keys, certain := d.keys.find(req.Args)
	switch req.Keys = keys; {
	case req.Action != protocol.Forward:
		c.reject(req, unsupported(d.command.Name, needsItsOwn))
	case !certain || len(keys) == 0:
		c.reject(req, unsupported(d.command.Name, "these arguments do not show its keys"))
	}
	return true
}
