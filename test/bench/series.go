//go:build linux

package main

import (
	"fmt"
	"slices"
)

// A figure is one of the things that a sample holds.
type figure func(sample) float64

func throughput(s sample) float64 { return s.throughput }
func p50(s sample) float64        { return s.p50 }
func p99(s sample) float64        { return s.p99 }
func cpu(s sample) float64        { return s.cpu }
func rss(s sample) float64        { return s.rss }

// A series is one figure across the rounds.
type series []float64

func (r *runner) series(of figure) series {
	var all series
	for _, s := range r.samples {
		all = append(all, of(s))
	}
	return all
}

// over gives the runner's figure as a multiple of the other's, round by round.
func (r *runner) over(other *runner, of figure) series {
	ratios := r.series(of)
	for round, s := range other.samples {
		ratios[round] /= of(s)
	}
	return ratios
}

func (s series) quantile(share float64) float64 {
	return slices.Sorted(slices.Values(s))[int(share*float64(len(s)-1)+0.5)]
}

func (s series) median() float64 { return s.quantile(0.5) }

func (s series) withSpread(decimals int) string {
	return fmt.Sprintf("%.*f (%.*f-%.*f)", decimals, s.median(), decimals, s.quantile(0.25), decimals, s.quantile(0.75))
}
