//go:build !linux

package filewatch

import (
	"context"
	"errors"
	"time"
)

type watcher struct{}

func watch([]string) (watcher, error) { return watcher{}, errors.ErrUnsupported }

func (watcher) wait(context.Context, time.Duration) {}
