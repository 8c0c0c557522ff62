package postgres

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

const (
	// silence is how long the server may leave our status updates unanswered.
	silence = time.Minute
	// A large transaction is passed on in pieces of about so many bytes of log.
	pieceSize = 32 << 10
)

// A reader turns the stream into batches. The server sends only what has committed,
// one whole transaction after another, so it need keep none.
type reader struct {
	*session
	queue     *change.Queue[Mark]
	relations map[uint32][]binding

	batch     change.Batch[Mark]
	current   Mark // zero between transactions
	committed time.Time
	unsent    int // bytes of log behind batch
}

func (s *session) Read(ctx context.Context, queue *change.Queue[Mark], streaming func()) error {
	options := pglogrepl.StartReplicationOptions{
		Mode:       pglogrepl.LogicalReplication,
		PluginArgs: []string{"proto_version '1'", "publication_names '" + s.Name + "'", "messages 'true'"},
	}
	starting, cancel := context.WithTimeout(ctx, change.Timeout)
	err := pglogrepl.StartReplication(starting, s.stream, s.Name, 0, options)
	if cancel(); err == nil {
		s.streaming.Store(true)
		streaming()
		err = (&reader{session: s, queue: queue, relations: map[uint32][]binding{}}).run(ctx)
	}
	// An invalidated slot has a code that other faults share, so Start looks for that itself.
	if code := errorCode(err); code == undefinedObject || code == undefinedFile {
		s.lost = true
		return fmt.Errorf("%w: %s", change.ErrLost, serverMessage(err))
	}
	return err
}

func (r *reader) run(ctx context.Context) error {
	// Past pgconn, which would allow no status update while a read waits.
	socket, frontend := r.stream.Conn(), r.stream.Frontend()
	defer context.AfterFunc(ctx, func() { _ = socket.SetReadDeadline(time.Now()) })()
	for {
		if frontend.ReadBufferLen() == 0 || r.unsent == 0 {
			_ = socket.SetReadDeadline(time.Now().Add(silence))
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		message, err := frontend.Receive()
		if err != nil {
			return err
		}
		switch message := message.(type) {
		case *pgproto3.CopyData:
			err = r.receive(ctx, message.Data)
		case *pgproto3.ErrorResponse:
			err = pgconn.ErrorResponseToPgError(message)
		case *pgproto3.CopyDone, *pgproto3.CommandComplete:
			err = errors.New("the server ended the stream")
		}
		if err != nil {
			return err
		}
	}
}

func (r *reader) receive(ctx context.Context, data []byte) error {
	if len(data) > 0 && data[0] == pglogrepl.PrimaryKeepaliveMessageByteID {
		keepalive, err := pglogrepl.ParsePrimaryKeepaliveMessage(data[1:])
		if err != nil || r.current != (Mark{}) {
			return err
		}
		// Without this, a quiet table on a busy server would hold the log for ever.
		return r.end(ctx, keepalive.ServerWALEnd)
	}
	message, err := parse(data)
	if err != nil {
		return err
	}
	switch m := message.(type) {
	case *pglogrepl.BeginMessage:
		r.current, r.committed = Mark{xid: m.Xid, lsn: m.FinalLSN}, m.CommitTime
	case *pglogrepl.CommitMessage:
		return r.end(ctx, m.TransactionEndLSN)
	case *pglogrepl.RelationMessage:
		if err := r.bind(ctx, m); err != nil {
			return err
		}
	case *pglogrepl.InsertMessage:
		r.row(m.RelationID, nil, m.Tuple, false)
	case *pglogrepl.UpdateMessage:
		r.row(m.RelationID, m.OldTuple, m.NewTuple, true)
	case *pglogrepl.DeleteMessage:
		r.row(m.RelationID, m.OldTuple, nil, true)
	case *pglogrepl.TruncateMessage:
		for _, id := range m.RelationIDs {
			for _, b := range r.relations[id] {
				r.batch.Gap(b.table, "TRUNCATE")
			}
		}
	case *pglogrepl.LogicalDecodingMessage:
		if m.Prefix == change.Label {
			r.batch.Keys = append(r.batch.Keys, bytes.FieldsFunc(bytes.Clone(m.Content), func(c rune) bool { return c == '\n' || c == '\r' })...)
		}
		if !m.Transactional {
			return r.queue.Put(ctx, &r.batch, Mark{lsn: m.LSN - 1}, time.Now())
		}
	}
	if r.unsent += len(data); r.unsent < pieceSize {
		return nil
	}
	r.unsent = 0
	return r.queue.Put(ctx, &r.batch, r.current, r.committed)
}

func (r *reader) end(ctx context.Context, at pglogrepl.LSN) error {
	cause := r.current
	r.current, r.unsent, r.batch.Ended = Mark{}, 0, append(r.batch.Ended, Mark{lsn: at})
	return r.queue.Put(ctx, &r.batch, cause, r.committed)
}

func parse(data []byte) (message pglogrepl.Message, err error) {
	defer func() {
		if recover() != nil { // the library trusts the lengths that it reads
			err = errors.New("the server sent a malformed message")
		}
	}()
	record, err := pglogrepl.ParseXLogData(data[1:])
	if err != nil {
		return nil, err
	}
	return pglogrepl.Parse(record.WALData)
}

func (s *session) Confirm(marks []Mark) error {
	// A keepalive can name a place before the slot's, while the server reads up to that.
	for _, mark := range marks {
		s.confirmed.Store(max(s.confirmed.Load(), uint64(mark.lsn)))
	}
	return nil
}

func (s *session) Save(ctx context.Context) (retained int64, err error) {
	if s.streaming.Load() {
		_ = s.stream.Conn().SetWriteDeadline(time.Now().Add(change.Timeout))
		update := pglogrepl.StandbyStatusUpdate{WALWritePosition: pglogrepl.LSN(s.confirmed.Load()), ReplyRequested: true}
		if err := pglogrepl.SendStandbyStatusUpdate(ctx, s.stream, update); err != nil {
			return 0, err
		}
	}
	text, err := s.control.value(ctx, "SELECT coalesce(pg_current_wal_lsn() - restart_lsn, 0) FROM pg_replication_slots WHERE slot_name = $1", s.Name)
	retained, _ = strconv.ParseInt(text, 10, 64) // with no slot, Read fails
	return retained, err
}
