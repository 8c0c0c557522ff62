package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
)

// Each of a pool's databases is a pool of the table, so a session's database only says
// which of those is its home.

var noDatabase = refusal{protocol.ClientError, command.DroppedDatabaseMessage}

// linkDatabases follows the binding of every pool.
func (p *poolRoutes) linkDatabases() {
	if p.table.Number == 0 {
		for _, table := range p.routes.view.Table.Databases(p.table) {
			p.databases = append(p.databases, p.routes.pools[table.Index])
		}
	}
}

// homeIn returns nil if the routes lack the listener's pool, or the session's database.
func (s *session) homeIn(r *routes) *poolRoutes {
	if first := r.poolFor(s.listener); first != nil && int(s.database) < len(first.databases) {
		return first.databases[s.database]
	}
	return nil
}

// homeless says why a session has no home.
func (s *session) homeless() *refusal {
	if s.routes.poolFor(s.listener) == nil {
		return &noPool
	}
	return &noDatabase
}

func (s *session) Database() int { return int(s.database) }

func (s *session) SetDatabase(number int) {
	s.database = uint16(number)
	s.bind()
}
