package mysql

import (
	"bytes"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"

	driver "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-mysql-org/go-mysql/replication"
	"golang.org/x/text/encoding/charmap"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

// shapelessTypes are those that clients spell in different ways.
var shapelessTypes = []string{"float", "double", "json", "vector", "geometry", "point", "linestring", "polygon",
	"multipoint", "multilinestring", "multipolygon", "geometrycollection", "geomcollection"}

// charsets turn text into UTF-8, as a client gets it.
var charsets = map[string]func([]byte) []byte{
	"utf8mb4": unchanged, "utf8mb3": unchanged, "utf8": unchanged, "ascii": unchanged, "binary": unchanged,
	"latin1": func(text []byte) []byte {
		converted := make([]byte, 0, len(text))
		for _, c := range text {
			// MySQL's latin1 is Windows-1252, with the five gaps of that standing for themselves.
			r := charmap.Windows1252.DecodeByte(c)
			if r == '\uFFFD' {
				r = rune(c)
			}
			converted = append(converted, string(r)...)
		}
		return converted
	},
}

func unchanged(text []byte) []byte { return text }

// decodeRows spares the library the tables that do not matter. A row that it cannot
// read must not stop the others for good, so that becomes a gap.
func (r *reader) decodeRows(e *replication.RowsEvent, data []byte) error {
	at, err := e.DecodeHeader(data)
	if err == nil && (*r.catalog.Load())[r.nameOf(string(e.Table.Schema), string(e.Table.Table))] != nil && e.DecodeData(at, data) != nil {
		e.Rows = nil
	}
	return err
}

func (r *reader) rows(e *replication.RowsEvent) error {
	name := r.nameOf(string(e.Table.Schema), string(e.Table.Table))
	if name.name == stateTableName {
		if r.tx.mark.save = true; name == r.nameOf(r.login.database, stateTableName) {
			r.unproven = nil
		}
	}
	entry := (*r.catalog.Load())[name]
	if entry == nil {
		return nil
	}
	batch := &r.tx.held
	if entry.final {
		batch = &r.tx.sure
	}
	for _, c := range entry.cascades {
		if c.setOffBy(e) {
			batch.Gap(c.to, fmt.Sprintf("a change to %s.%s may have cascaded to it", name.schema, name.name))
		}
	}
	if entry.table == nil {
		return nil
	}
	b := r.bindings[name]
	if b == nil || b.entry != entry || !b.fits(e.Table) {
		b = bind(entry, e.Table, r.charsetOf)
		r.bindings[name] = b
	}
	first := len(batch.Keys)
	b.addKeys(batch, e)
	return r.grown(batch.Keys[first:])
}

func (c cascade) setOffBy(e *replication.RowsEvent) bool {
	switch e.Type() {
	case replication.EnumRowsEventTypeInsert:
		return false
	case replication.EnumRowsEventTypeDelete:
		return c.onDelete
	}
	for _, column := range c.onUpdate {
		at := indexOf(e.Table.ColumnNameString(), column)
		if at < 0 || e.Rows == nil {
			return true
		}
		for i := 0; i+1 < len(e.Rows); i += 2 {
			if !slices.Contains(e.SkippedColumns[i+1], at) && !reflect.DeepEqual(e.Rows[i][at], e.Rows[i+1][at]) {
				return true
			}
		}
	}
	return false
}

// A binding finds a table's columns in rows, by what the log says of the table as it
// was when they were written.
type binding struct {
	entry   *entry
	layout  *replication.TableMapEvent
	columns []column
	fault   string // unless empty, why rows give no keys
}

type column struct {
	index   int
	kind    string
	labels  []string // of an ENUM or SET
	isSet   bool
	width   int // of a BINARY, whose last zeros the log leaves out
	convert func([]byte) []byte
}

func (b *binding) fits(layout *replication.TableMapEvent) bool {
	old := b.layout
	sameTexts := func(a, b [][]byte) bool { return slices.EqualFunc(a, b, bytes.Equal) }
	return old == layout || old.TableID == layout.TableID && sameTexts(old.ColumnName, layout.ColumnName) &&
		bytes.Equal(old.ColumnType, layout.ColumnType) && slices.Equal(old.ColumnMeta, layout.ColumnMeta) &&
		slices.Equal(old.DefaultCharset, layout.DefaultCharset) && slices.Equal(old.ColumnCharset, layout.ColumnCharset) &&
		slices.EqualFunc(old.EnumStrValue, layout.EnumStrValue, sameTexts) && slices.EqualFunc(old.SetStrValue, layout.SetStrValue, sameTexts)
}

func bind(e *entry, layout *replication.TableMapEvent, charsetOf map[uint64]string) *binding {
	b := &binding{entry: e, layout: layout}
	for i, name := range e.table.Columns {
		at := indexOf(layout.ColumnNameString(), name)
		if at < 0 {
			if b.fault = "a row had no column " + name; len(layout.ColumnName) == 0 {
				b.fault = "a row was logged without binlog_row_metadata = FULL"
			}
			return b
		}
		c := column{index: at, kind: e.types[i], labels: layout.EnumStrValueMap()[at], isSet: layout.IsSetColumn(at), convert: unchanged}
		if c.isSet {
			c.labels = layout.SetStrValueMap()[at]
		}
		collation, isText := layout.CollationMap()[at]
		if layout.IsEnumOrSetColumn(at) {
			collation, isText = layout.EnumSetCollationMap()[at]
		}
		if set := charsetOf[collation]; isText {
			if c.convert = charsets[set]; set == "binary" && layout.ColumnType[at] == driver.MYSQL_TYPE_STRING && layout.IsCharacterColumn(at) {
				c.width = int(layout.ColumnMeta[at] & 0xFF)
			}
		}
		if c.convert == nil || slices.Contains(shapelessTypes, c.kind) {
			b.fault = "the column " + name + " had a type or character set that keys cannot be made of"
		}
		b.columns = append(b.columns, c)
	}
	return b
}

func (b *binding) addKeys(batch *change.Batch[Mark], e *replication.RowsEvent) {
	table := b.entry.table
	if b.fault != "" {
		batch.Gap(table, b.fault)
		return
	} else if e.Rows == nil {
		batch.Gap(table, "a row could not be decoded")
		return
	}
	images := make([]change.Row, 1, 2)
	if kind := e.Type(); kind != replication.EnumRowsEventTypeInsert && kind != replication.EnumRowsEventTypeDelete {
		images = images[:2]
	}
	for i := range images {
		images[i] = make(change.Row, len(b.columns))
	}
	for first := 0; first+len(images) <= len(e.Rows); first += len(images) {
		for i, image := range images {
			for j, c := range b.columns {
				switch {
				case !slices.Contains(e.SkippedColumns[first+i], c.index):
					image[j] = c.text(e.Rows[first+i][c.index])
				case i == 1: // the update left it alone
					image[j] = images[0][j]
				default:
					image[j] = nil
					batch.Gap(table, "a row was logged without binlog_row_image = FULL")
				}
			}
		}
		batch.Keys, batch.Rows = table.AppendKeys(batch.Keys, images...), batch.Rows+1
	}
}

// text spells a value as a query would return it, and NULL as nil.
func (c column) text(value any) []byte {
	switch v := value.(type) {
	case nil:
		return nil
	case string:
		return c.fromBytes(append([]byte{}, v...))
	case []byte:
		return c.fromBytes(append([]byte{}, v...))
	case int32:
		return strconv.AppendInt(nil, int64(v), 10)
	case int64:
		if c.labels != nil {
			return c.convert(append([]byte{}, c.label(uint64(v))...))
		} else if c.kind == "bit" {
			return strconv.AppendUint(nil, uint64(v), 10)
		}
		return strconv.AppendInt(nil, v, 10)
	}
	return fmt.Append(nil, value)
}

func (c column) label(number uint64) string {
	var chosen []string
	for i, label := range c.labels {
		if c.isSet && number>>i&1 != 0 || !c.isSet && number == uint64(i+1) {
			chosen = append(chosen, label)
		}
	}
	return strings.Join(chosen, ",")
}

func (c column) fromBytes(value []byte) []byte {
	value = append(value, make([]byte, max(0, c.width-len(value)))...)
	switch address, isAddress := netip.AddrFromSlice(value); {
	case c.kind == "uuid" && len(value) == 16:
		return fmt.Appendf(nil, "%x-%x-%x-%x-%x", value[:4], value[4:6], value[6:8], value[8:10], value[10:])
	case isAddress && (c.kind == "inet4" || c.kind == "inet6"):
		return address.AppendTo(nil)
	}
	return c.convert(value)
}
