package client

import (
	"context"
	"log/slog"
	"sync/atomic"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/cacheproxy/cacheproxy/internal/daemon/node"
)

// newLogger passes the member's log to the program's, until silence is called.
func newLogger(to *slog.Logger) (log *zap.Logger, silence func()) {
	if to == nil {
		return zap.NewNop(), func() {}
	}
	core := slogCore{handler: to.Handler(), silent: &atomic.Bool{}}
	return node.LimitRate(zap.New(core), func() {}), func() { core.silent.Store(true) }
}

type slogCore struct {
	handler slog.Handler
	silent  *atomic.Bool
}

// slogLevel relies on both scales having info at zero.
func slogLevel(level zapcore.Level) slog.Level { return slog.Level(level) * slog.LevelWarn }

func (c slogCore) Enabled(level zapcore.Level) bool {
	return !c.silent.Load() && c.handler.Enabled(context.Background(), slogLevel(level))
}

func (c slogCore) With(fields []zapcore.Field) zapcore.Core {
	return slogCore{c.handler.WithAttrs(attributes(fields)), c.silent}
}

func (c slogCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(entry.Level) {
		return checked.AddCore(entry, c)
	}
	return checked
}

func (c slogCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	record := slog.NewRecord(entry.Time, slogLevel(entry.Level), entry.Message, 0)
	record.AddAttrs(attributes(fields)...)
	_ = c.handler.Handle(context.Background(), record) // as slog does; zap would print the error
	return nil
}

func (slogCore) Sync() error { return nil }

func attributes(fields []zapcore.Field) (all []slog.Attr) {
	for _, field := range fields {
		encoder := zapcore.NewMapObjectEncoder()
		field.AddTo(encoder)
		if value, ok := encoder.Fields[field.Key]; ok {
			all = append(all, slog.Any(field.Key, value))
		}
	}
	return all
}
