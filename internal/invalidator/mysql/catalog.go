package mysql

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

// A catalog has what the log does not say of the tables that matter. It is never changed.
type catalog map[tableName]*entry

type entry struct {
	table *change.Table // nil for one that only cascades to others
	// types are those of table.Columns, for the few that the log has as mere bytes.
	types []string
	// final is for an engine that cannot roll back.
	final    bool
	cascades []cascade
}

// A cascade is a way by which a change to one table reaches another's rows. InnoDB
// does that itself, so those rows are not in the log.
type cascade struct {
	to       *change.Table
	onDelete bool
	onUpdate []string // columns
}

func (c catalog) open(name tableName) *entry {
	if c[name] == nil {
		c[name] = &entry{}
	}
	return c[name]
}

// A surveyor makes a catalog.
type surveyor struct {
	*session
	catalog     catalog
	problems    *change.Problems
	definitions map[tableName]statement
}

func (s *session) loadCatalog(ctx context.Context, problems *change.Problems) error {
	v := surveyor{s, catalog{}, problems, map[tableName]statement{}}
	for _, table := range s.Tables {
		if err := v.survey(ctx, table); err != nil {
			return err
		}
	}
	s.catalog.Store(&v.catalog)
	return nil
}

// definition is empty for a table that is missing or hidden. It asks by SHOW because
// MariaDB's information_schema hides foreign keys from a user who may only SELECT.
func (v surveyor) definition(ctx context.Context, name tableName) (statement, error) {
	if known, ok := v.definitions[name]; ok {
		return known, nil
	}
	rows, err := v.control.query(ctx, "SHOW CREATE TABLE "+name.quoted())
	switch v.definitions[name] = nil; {
	case denied(err):
		v.problems.Addf("the user may not see how %s.%s is defined; run: GRANT SELECT ON %s TO %s", name.schema, name.name, name.quoted(), v.account(ctx))
	case missing(err):
		v.problems.Addf("there is no table %s.%s; create it, or correct the config", name.schema, name.name)
	case err != nil:
		return nil, err
	default:
		v.definitions[name] = split(rows[0][1])
	}
	return v.definitions[name], nil
}

func (v surveyor) survey(ctx context.Context, table *change.Table) error {
	name := v.nameOf(table.Schema, table.Name)
	e := v.catalog.open(name)
	if e.table != nil {
		v.problems.Addf("%s and %s are one table to this server; join their keys", e.table, table)
		return nil
	}
	e.table, e.types = table, make([]string, len(table.Columns))
	definition, err := v.definition(ctx, name)
	if definition == nil {
		return err
	} else if !definition.starts("CREATE", "TABLE") {
		v.problems.Addf("%s is not a table, so it has no changes in the log; name the tables that it reads", table)
		return nil
	}
	e.final = !definition.has("ENGINE", "=", "InnoDB") && !definition.has("ENGINE", "=", "ROCKSDB")
	if err := v.checkColumns(ctx, name, e); err != nil || table.IgnoreCascades {
		return err
	}
	return v.trace(ctx, table, name, true, nil, map[string]bool{})
}

func (v surveyor) checkColumns(ctx context.Context, name tableName, e *entry) error {
	rows, err := v.control.query(ctx, "SHOW FULL COLUMNS FROM "+name.quoted())
	if err != nil && !missing(err) {
		return err
	}
	var names []string
	for _, row := range rows {
		if names = append(names, row[0]); strings.Contains(row[1], "COMPRESSED") {
			v.problems.Addf("the column %s of %s is COMPRESSED, so its rows cannot be read from the log; compress the table instead", row[0], e.table)
		}
	}
	for i, column := range e.table.Columns {
		at := indexOf(names, column)
		if at < 0 {
			v.problems.Addf("%s has no column %s; it has %s", e.table, column, strings.Join(names, ", "))
			continue
		}
		kind, collation, extra := split(rows[at][1])[0].text, rows[at][2], rows[at][6]
		charset, _, _ := strings.Cut(collation, "_")
		switch e.types[i] = kind; {
		case slices.Contains(shapelessTypes, kind):
			v.problems.Addf("the column %s of %s is a %s, which has no one spelling; name a stored generated column that spells it as the application does", column, e.table, kind)
		case strings.Contains(extra, "VIRTUAL"):
			v.problems.Addf("the column %s of %s is virtual, so the log may lack it; make it STORED", column, e.table)
		case charset != "" && charsets[charset] == nil:
			v.problems.Addf("the column %s of %s is in %s; convert it to utf8mb4", column, e.table, charset)
		}
	}
	return nil
}

// indexOf finds a column, whose letter case never counts.
func indexOf(names []string, column string) int {
	return slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, column) })
}

// trace finds the cascades that reach a table by way of child. What matters of child
// is its deletes, if asked for, and updates of some columns, or with nil of any.
func (v surveyor) trace(ctx context.Context, to *change.Table, child tableName, deletes bool, columns []string, seen map[string]bool) error {
	visit := fmt.Sprint(child, deletes, columns)
	if seen[visit] {
		return nil
	}
	seen[visit] = true
	definition, err := v.definition(ctx, child)
	if err != nil {
		return err
	}
	for _, r := range definition.references(child.schema) {
		matters := columns == nil || slices.ContainsFunc(r.columns, func(column string) bool { return indexOf(columns, column) >= 0 })
		c := cascade{to: to, onDelete: r.deletes && deletes || r.clears && matters, onUpdate: []string{}}
		if r.follows && matters {
			c.onUpdate = r.parentColumns
		} else if !c.onDelete {
			continue
		}
		// Keys that others refer to seldom change, but their rows are often deleted.
		if c.onDelete && columns == nil && to.Namespace == "" {
			v.problems.Addf("deleting from %s.%s changes %s by a foreign key, which the log leaves out; give %s a namespace, or make the key ON DELETE RESTRICT, or if the application changes those rows itself first, set ignore_cascades",
				r.parent.schema, r.parent.name, to, to)
		}
		parent := v.nameOf(r.parent.schema, r.parent.name)
		e := v.catalog.open(parent)
		e.cascades = append(e.cascades, c)
		if err := v.trace(ctx, to, parent, c.onDelete, c.onUpdate, seen); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) loadCollations(ctx context.Context) error {
	// From MariaDB 10.10, only this table has the ids of all.
	rows, err := s.control.query(ctx, "SELECT ID, CHARACTER_SET_NAME FROM information_schema.COLLATION_CHARACTER_SET_APPLICABILITY")
	if errorCode(err) != 0 {
		rows, err = s.control.query(ctx, "SELECT ID, CHARACTER_SET_NAME FROM information_schema.COLLATIONS")
	}
	s.charsetOf = map[uint64]string{}
	for _, row := range rows {
		if id, err := strconv.ParseUint(row[0], 10, 64); err == nil {
			s.charsetOf[id] = row[1]
		}
	}
	return err
}
