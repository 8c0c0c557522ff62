//go:build !linux

package resident

func shedProgram() {}
