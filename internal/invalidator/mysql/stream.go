package mysql

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"time"

	"github.com/go-mysql-org/go-mysql/client"
	driver "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-mysql-org/go-mysql/replication"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

const (
	// silence is how long the server may send nothing, not even a heartbeat.
	silence = time.Minute
	// preparedXA is the flag of a MariaDB GTID event that starts an XA transaction.
	preparedXA = 64
)

// A reader turns events into batches.
type reader struct {
	*session
	ctx       context.Context // the library's callbacks have none
	queue     *change.Queue[Mark]
	streaming func() // nil once called

	file     place
	tx       transaction
	prepared map[string]*transaction
	bindings map[tableName]*binding
	// unproven is the position read so far, until the log has shown our own last save.
	// That was written after the position that it names. If the log ends without it,
	// this is another log with the same numbers, as after RESET MASTER.
	unproven driver.GTIDSet
}

func (s *session) Read(ctx context.Context, queue *change.Queue[Mark], streaming func()) error {
	ctx, cancel := context.WithCancel(ctx)
	r := &reader{session: s, ctx: ctx, queue: queue, streaming: streaming, unproven: s.from.Clone(),
		prepared: map[string]*transaction{}, bindings: map[tableName]*binding{}}
	syncer := replication.NewBinlogSyncer(r.settings())
	err := r.prove(nil)
	if err == nil {
		var stream *replication.BinlogStreamer
		if stream, err = syncer.StartSyncGTID(s.from); err == nil {
			_, err = stream.GetEvent(ctx) // events go to HandleEvent, so this only waits for the end
		}
	}
	cancel()
	syncer.Close()
	switch {
	case denied(err):
		return change.Problems{"the user may not read the log; run: GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO " + s.account(context.WithoutCancel(ctx))}
	case errorCode(err) == driver.ER_MASTER_FATAL_ERROR_READING_BINLOG, errors.Is(err, errOtherLog):
		s.lost = "the log was purged, reset or damaged past the saved position"
		return fmt.Errorf("%w: %s", change.ErrLost, serverMessage(err))
	}
	return err
}

var errOtherLog = errors.New("the log is not the one that it was saved for")

func (r *reader) prove(gtid driver.GTIDSet) error {
	if r.unproven == nil {
		return nil
	}
	if gtid != nil {
		if err := r.unproven.Update(gtid.String()); err != nil {
			return err
		}
	}
	if r.unproven.Contain(r.head) {
		return errOtherLog
	}
	return nil
}

func (r *reader) settings() replication.BinlogSyncerConfig {
	var dialed atomic.Bool
	return replication.BinlogSyncerConfig{
		// The server drops a replica when another comes with its id, so keep clear of those that people choose.
		ServerID: 1<<31 | rand.Uint32(),
		Flavor:   r.flavor, Host: r.login.address, User: r.login.user, Password: r.login.password, TLSConfig: r.tls,
		HeartbeatPeriod: time.Second, ReadTimeout: silence, DisableRetrySync: true,
		VerifyChecksum: true, DiscardGTIDSet: true, TimestampStringLocation: time.UTC, EventCacheCount: 1,
		FillZeroLogPos:          true, // which also asks MariaDB for the text of statements
		Logger:                  slog.New(slog.DiscardHandler),
		SynchronousEventHandler: r, RowsEventDecodeFunc: r.decodeRows,
		Option: func(c *client.Conn) error {
			// We stop reading while the cache is down.
			_, err := c.Execute("SET SESSION net_write_timeout = 3600")
			return err
		},
		// On closing, the library would connect again and KILL its old connection's id.
		// After a restart of the server, that can be one of the application's.
		Dialer: func(ctx context.Context, network, address string) (net.Conn, error) {
			if dialed.Swap(true) {
				return nil, net.ErrClosed
			}
			return new(net.Dialer).DialContext(ctx, network, address)
		},
	}
}

// HandleEvent is called by the library, for one event at a time.
func (r *reader) HandleEvent(event *replication.BinlogEvent) error {
	header := event.Header
	at := place{r.file.file, int64(header.LogPos)}
	switch e := event.Event.(type) {
	case *replication.RotateEvent:
		r.file = placeAt(string(e.NextLogName), int64(e.Position))
	case *replication.HeartbeatEvent:
		if header.LogPos != 0 && r.tx.mark.gtid == nil {
			return r.queue.Put(r.ctx, &change.Batch[Mark]{Ended: []Mark{{at: at}}}, Mark{}, time.Time{})
		}
	case *replication.MariadbGTIDEvent:
		r.begin(&driver.MariadbGTIDSet{Sets: map[uint32]*driver.MariadbGTID{e.GTID.DomainID: &e.GTID}}, at, header)
		r.tx.open, r.tx.twoPhase = !e.IsStandalone(), e.Flags&preparedXA != 0
	case *replication.GTIDEvent:
		return r.beginMySQL(e, at, header)
	case *replication.GtidTaggedLogEvent:
		return r.beginMySQL(&e.GTIDEvent, at, header)
	case *replication.MariadbAnnotateRowsEvent:
		return r.comments(string(e.Query))
	case *replication.RowsQueryEvent:
		return r.comments(string(e.Query))
	case *replication.RowsEvent:
		return r.rows(e)
	case *replication.QueryEvent:
		return r.query(string(e.Query), string(e.Schema), at)
	case *replication.ExecuteLoadQueryEvent: // the library does not give its text
		r.tx.sure.OpenGaps().AddAll(r.Tables, "a LOAD DATA was logged as a statement, not as rows")
	case *replication.XIDEvent:
		return r.commit(at)
	case *replication.TransactionPayloadEvent:
		for _, inner := range e.Events {
			if err := r.HandleEvent(inner); err != nil {
				return err
			}
		}
	case *replication.GenericEvent:
		return r.otherEvent(header.EventType, e.Data, at)
	}
	return nil
}

func (r *reader) beginMySQL(e *replication.GTIDEvent, at place, header *replication.EventHeader) error {
	if header.EventType == replication.ANONYMOUS_GTID_EVENT {
		return errors.New("a transaction has no GTID; set gtid_mode = ON")
	}
	gtid, err := e.GTIDNext()
	if r.begin(gtid, at, header); e.ImmediateCommitTimestamp != 0 {
		r.tx.committed = e.ImmediateCommitTime()
	}
	return err
}

func (r *reader) otherEvent(kind replication.EventType, data []byte, at place) error {
	switch kind {
	case replication.XA_PREPARE_LOG_EVENT:
		if onePhase := len(data) > 0 && data[0] != 0; onePhase {
			return r.commit(at)
		}
		return r.prepare(at)
	case replication.INCIDENT_EVENT:
		r.tx.sure.OpenGaps().AddAll(r.Tables, "the server noted that changes are missing from the log")
		return r.commit(at)
	}
	return nil
}
