package node

import (
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// logLinesPerSecond bounds the lines with any one message, so that a flood of
// one kind neither fills the disk nor hides the others.
const logLinesPerSecond = 100

// LimitRate drops all lines past the bound, where zap's usual sampling keeps a
// fixed share of them, and so grows with the flood.
func LimitRate(log *zap.Logger, dropped func()) *zap.Logger {
	count := zapcore.SamplerHook(func(_ zapcore.Entry, decision zapcore.SamplingDecision) {
		if decision&zapcore.LogDropped != 0 {
			dropped()
		}
	})
	return log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
		return zapcore.NewSamplerWithOptions(core, time.Second, logLinesPerSecond, 0, count)
	}))
}
