package routing

// The prefixes that a document names are few and the operator's own, so unlike those found
// in keys they may label metrics.

// A NamedPrefix is a prefix or a pattern of the document, and a pool that holds such keys.
type NamedPrefix struct {
	Pool   string // as declared
	Prefix string
}

// NamedPrefixes returns all of the table's, some perhaps twice.
func (t *Table) NamedPrefixes() (all []NamedPrefix) {
	for _, pool := range t.DeclaredPools() {
		for _, prefix := range pool.sortedPrefixes() {
			all = append(all, NamedPrefix{pool.Route([]byte(prefix)).Name, prefix})
		}
		for _, prefix := range pool.Counters.All() {
			all = append(all, NamedPrefix{pool.Name, prefix})
		}
		for _, rule := range pool.Namespaces {
			all = append(all, NamedPrefix{pool.Name, string(rule.Pattern)})
		}
	}
	return all
}

// PrefixesOf calls visit with each that applies to a key sent to the pool, some perhaps twice.
func (p *Pool) PrefixesOf(key []byte, visit func(prefix []byte)) {
	for p.prefixes != nil {
		next, length := p.prefixes.match(key)
		if next == nil {
			break
		}
		visit(key[:length])
		p = next
	}
	if prefix := p.Counters.PrefixOf(key); prefix != "" {
		visit(key[:len(prefix)])
	}
	if _, rule := p.Namespaces.Of(key); rule != nil {
		visit([]byte(rule.Pattern))
	}
}
