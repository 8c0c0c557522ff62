package testbed

import (
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
)

// A Zone is what a DNS server knows. Names end in a dot.
type Zone struct {
	// Service is the answer to every SRV query.
	Service []net.SRV
	Hosts   map[string][]string
	// Failing is a name whose queries fail.
	Failing string
}

// A DNSServer answers on loopback, by UDP up to 512 bytes and by TCP.
type DNSServer struct {
	Addr string
	// SRVQueries counts those that came by UDP, one for each look-up.
	SRVQueries atomic.Int64

	zones atomic.Pointer[[]Zone]
}

// DNS starts a server that knows nothing.
func DNS(t testing.TB) *DNSServer {
	t.Helper()
	tcp, udp := listenOnBoth(t)
	s := &DNSServer{Addr: tcp.Addr().String()}
	s.Serve(Zone{})
	var running sync.WaitGroup
	t.Cleanup(func() {
		_, _ = tcp.Close(), udp.Close()
		running.Wait()
	})
	running.Go(func() {
		for query := make([]byte, 1500); ; {
			n, from, err := udp.ReadFrom(query)
			if err != nil {
				return
			}
			_, _ = udp.WriteTo(s.answer(query[:n], true), from)
		}
	})
	running.Go(func() {
		for conn, err := tcp.Accept(); err == nil; conn, err = tcp.Accept() {
			var size uint16
			_ = binary.Read(conn, binary.BigEndian, &size)
			query, _ := io.ReadAll(io.LimitReader(conn, int64(size)))
			reply := s.answer(query, false)
			_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
			_ = conn.Close()
		}
	})
	return s
}

// listenOnBoth cannot use FreeAddr, which reserves a port by holding its UDP side.
func listenOnBoth(t testing.TB) (net.Listener, net.PacketConn) {
	t.Helper()
	for tries := 1; ; tries++ {
		tcp, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
		must(t, err)
		udp, err := new(net.ListenConfig).ListenPacket(t.Context(), "udp", tcp.Addr().String())
		if err == nil || tries == 20 {
			must(t, err)
			return tcp, udp
		}
		_ = tcp.Close()
	}
}

// Serve sets the zone. Of several, each SRV look-up gets the next.
func (s *DNSServer) Serve(zones ...Zone) { s.zones.Store(&zones) }

// AwaitLookups returns once n more SRV look-ups have begun.
func (s *DNSServer) AwaitLookups(t testing.TB, n int64) {
	t.Helper()
	n += s.SRVQueries.Load()
	Eventually(t, "more look-ups", func() bool { return s.SRVQueries.Load() >= n })
}

func (s *DNSServer) answer(query []byte, udp bool) []byte {
	var m dnsmessage.Message
	if m.Unpack(query) != nil || len(m.Questions) != 1 {
		return nil
	}
	question, zones := m.Questions[0], *s.zones.Load()
	if udp && question.Type == dnsmessage.TypeSRV {
		s.SRVQueries.Add(1)
	}
	zone := zones[int(s.SRVQueries.Load())%len(zones)]
	m.Response, m.Authoritative, m.Additionals = true, true, nil
	add := func(body dnsmessage.ResourceBody) {
		m.Answers = append(m.Answers, dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class}, Body: body})
	}
	for _, srv := range zone.Service {
		if question.Type == dnsmessage.TypeSRV {
			add(&dnsmessage.SRVResource{Priority: srv.Priority, Weight: srv.Weight, Port: srv.Port, Target: dnsmessage.MustNewName(srv.Target)})
		}
	}
	for _, text := range zone.Hosts[question.Name.String()] {
		if ip := netip.MustParseAddr(text); ip.Is4() && question.Type == dnsmessage.TypeA {
			add(&dnsmessage.AResource{A: ip.As4()})
		} else if ip.Is6() && question.Type == dnsmessage.TypeAAAA {
			add(&dnsmessage.AAAAResource{AAAA: ip.As16()})
		}
	}
	if question.Name.String() == zone.Failing {
		m.RCode, m.Answers = dnsmessage.RCodeServerFailure, nil
	}
	reply, _ := m.Pack()
	if udp && len(reply) > 512 {
		m.Truncated, m.Answers = true, m.Answers[:1]
		reply, _ = m.Pack()
	}
	return reply
}
