package daemon

import "go.uber.org/zap"

func newReshard(*zap.Logger) []agent { return nil }
