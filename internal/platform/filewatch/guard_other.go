//go:build !linux

package filewatch

import (
	"context"
	"errors"
	"time"
)

type guard struct{}

func watch([]string) (guard, error) { return guard{}, errors.ErrUnsupported }

func (guard) rest(context.Context, time.Duration) {}
