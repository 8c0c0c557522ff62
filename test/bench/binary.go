//go:build linux

package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"net"
	"strings"
	"time"
)

func printBinaryHeading(options) {
	fmt.Printf("\nBinary: memcached's two protocols, under the reads of the CPU study. A read of several keys is a getkq for each, then a noop.\n\n")
	printCPUColumns()
}

func (l *lab) compareBinary() error {
	if l.protocol.name != "memcached" {
		return nil
	}
	for _, work := range basic(l.workloads) {
		work.only = onlyReads // a write would change the CAS token that each response must have
		runners, err := l.prepareAll([]peer{ours{}.named("text"), ours{}.named("binary")}, work)
		if err == nil {
			err = l.switchToBinary(runners[1])
		}
		if err == nil {
			err = l.race(runners, flatOut)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", work, err)
		}
		for _, r := range runners {
			l.printCPU(r, runners[0])
		}
		l.closeFrom(0)
	}
	return nil
}

// switchToBinary spells a runner's reads anew, and gives it connections that have spoken no text.
func (l *lab) switchToBinary(r *runner) error {
	const get, noop, getkq = 0x00, 0x0a, 0x0d
	s := r.script
	tokens, err := tokensAt(r.listen, s.workload)
	if err != nil {
		return err
	}
	s.readHead, s.readTail = text{}, text{}
	if s.keysPerRead > 1 {
		s.readTail = text{packet(0x80, noop, 0, "", "", ""), packet(0x81, noop, 0, "", "", "")}
	}
	for i, token := range tokens {
		key, value := item(i, s.valueSize)
		opcode, echo := byte(get), ""
		if s.keysPerRead > 1 {
			opcode, echo = getkq, key
		}
		s.readItems[i] = text{packet(0x80, opcode, 0, "", key, ""), packet(0x81, opcode, token, "\x00\x00\x00\x00", echo, value)}
	}
	if r.load, err = l.connect(r.listen, manners{}, l.connections); err == nil {
		_, err = r.load.run(s.mix(0), warmUp)
	}
	return err
}

func packet(magic, opcode byte, token uint64, extras, key, value string) string {
	body, be := extras+key+value, binary.BigEndian
	header := append(be.AppendUint16([]byte{magic, opcode}, uint16(len(key))), byte(len(extras)), 0, 0, 0)
	return string(be.AppendUint64(be.AppendUint32(be.AppendUint32(header, uint32(len(body))), 0), token)) + body
}

// tokensAt asks for the CAS token of each of a workload's keys.
func tokensAt(addr string, work workload) ([]uint64, error) {
	conn, err := net.DialTimeout("tcp", addr, patience)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(populateLimit))
	var requests strings.Builder
	for i := range work.keys {
		fmt.Fprintf(&requests, "mg %s c\r\n", keyName(i))
	}
	go fmt.Fprint(conn, requests.String()) // if it fails, so do the reads
	tokens, replies := make([]uint64, work.keys), bufio.NewReader(conn)
	for i := 0; i < len(tokens) && err == nil; i++ {
		_, err = fmt.Fscanf(replies, "HD c%d\n", &tokens[i])
	}
	return tokens, err
}
