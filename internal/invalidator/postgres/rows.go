package postgres

import (
	"context"
	"encoding/hex"
	"slices"
	"strconv"

	"github.com/jackc/pglogrepl"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

const byteaType = 17

// A binding finds a table's columns in the rows of one relation, as that was when
// the rows were written.
type binding struct {
	table   *change.Table
	columns []column
	// Unless empty, these say why no row, or no old row, gives keys.
	noRow, noOldRow string
}

type column struct {
	index int
	bytea bool
}

// bind is called before a relation's first row, and again after each change to it.
func (r *reader) bind(ctx context.Context, relation *pglogrepl.RelationMessage) error {
	if !slices.ContainsFunc(r.Tables, func(t *change.Table) bool { return t.Schema == relation.Namespace && t.Name == relation.RelationName }) {
		// A partition, which this very transaction may have made.
		if err := awaitSnapshot(ctx, r.control, []Mark{r.current}); err != nil {
			return err
		}
	}
	names, err := r.control.query(ctx, `WITH RECURSIVE up(oid) AS (
			SELECT $1::oid UNION SELECT inhparent FROM pg_inherits JOIN up ON inhrelid = up.oid)
		SELECT nspname, relname FROM up JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace`,
		strconv.FormatUint(uint64(relation.RelationID), 10))
	if err != nil {
		return err
	}
	names = append(names, []string{relation.Namespace, relation.RelationName})
	var bindings []binding
	for _, table := range r.Tables {
		if slices.ContainsFunc(names, func(name []string) bool { return name[0] == table.Schema && name[1] == table.Name }) {
			bindings = append(bindings, newBinding(table, relation))
		}
	}
	if gone := len(names) == 1; gone && len(bindings) == 0 {
		// It may have been a partition that came and went between two reviews.
		for _, table := range r.Tables {
			kind, err := r.control.value(ctx, "SELECT relkind FROM pg_class WHERE oid = to_regclass($1)", quote(table.Schema)+"."+quote(table.Name))
			if err != nil {
				return err
			} else if kind == "p" {
				r.batch.Gap(table, "a table that may have been its partition was dropped")
			}
		}
	}
	r.relations[relation.RelationID] = bindings
	return nil
}

func newBinding(table *change.Table, relation *pglogrepl.RelationMessage) binding {
	b := binding{table: table}
	for _, name := range table.Columns {
		at := slices.IndexFunc(relation.Columns, func(c *pglogrepl.RelationMessageColumn) bool { return c.Name == name })
		if at < 0 {
			b.noRow = "a row had no column " + name
			break
		}
		if inIdentity := relation.Columns[at].Flags&1 != 0; !inIdentity {
			b.noOldRow = "a change lacked the old value of " + name
		}
		b.columns = append(b.columns, column{index: at, bytea: relation.Columns[at].DataType == byteaType})
	}
	return b
}

// row adds the keys of one change. An update that left the replica identity alone
// comes with no old row, and then the new one stands for both.
func (r *reader) row(relation uint32, before, after *pglogrepl.TupleData, existed bool) {
	for _, b := range r.relations[relation] {
		r.batch.Rows++
		if b.noRow != "" {
			r.batch.Gap(b.table, b.noRow)
			continue
		}
		if existed && b.noOldRow != "" {
			r.batch.Gap(b.table, b.noOldRow)
		}
		images := make([]change.Row, 0, 2)
		for _, tuple := range [...]*pglogrepl.TupleData{before, after} {
			if tuple == nil {
				continue
			}
			row, whole := b.values(tuple, before)
			if images = append(images, row); !whole {
				r.batch.Gap(b.table, "a change lacked a value that a key needs")
			}
		}
		r.batch.Keys = b.table.AppendKeys(r.batch.Keys, images...)
	}
}

func (b binding) values(tuple, before *pglogrepl.TupleData) (row change.Row, whole bool) {
	row, whole = make(change.Row, len(b.columns)), true
	for i, c := range b.columns {
		if c.index >= len(tuple.Columns) {
			return row, false
		}
		value := tuple.Columns[c.index]
		// A large value that did not change is only marked as such.
		if value.DataType == pglogrepl.TupleDataTypeToast && before != nil && c.index < len(before.Columns) {
			value = before.Columns[c.index]
		}
		switch {
		case value.DataType == pglogrepl.TupleDataTypeNull:
		case value.DataType != pglogrepl.TupleDataTypeText:
			whole = false
		case c.bytea && len(value.Data) >= len(`\x`):
			var err error
			row[i], err = hex.AppendDecode([]byte{}, value.Data[len(`\x`):])
			whole = whole && err == nil
		default:
			row[i] = value.Data
		}
	}
	return row, whole
}
