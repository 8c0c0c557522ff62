//go:build linux

package main

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

// ours is one way to run cacheproxy. The zero value has a fleet's defaults.
type ours struct {
	manners
	process string // one more setting of the process
	etcd    bool
	pool    string // one more setting of the pool
	hotKeys string
	cluster bool
	program string // in place of -binary
	zoned   bool   // the servers are in two zones, and the proxy in the first
}

func (o ours) named(name string) peer {
	return peer{name: name, configure: o.configure, manners: o.manners, ours: true}
}

func (o ours) configure(l *lab, at site) (localserver.Spec, error) {
	// Names keep placement the same from run to run, whatever the ports.
	servers := "servers:\n" + at.each("      - {name: s%[1]d, address: %[2]q}\n")
	if o.cluster {
		servers = "cluster:\n" + at.each("      - %[2]q\n")
	}
	if o.zoned {
		servers, o.process = "servers:\n", "zone: z0\n"+o.process
		for i, addr := range at.backends {
			servers += fmt.Sprintf("      - {name: s%d, address: %q, zone: z%d}\n", i, addr, i%2)
		}
	}
	routingFile, routingErr := at.writeFile("routing.yaml", fmt.Sprintf(`pools:
  main:
    protocol: %s
    timeout: 5s
    hot_keys: {%s}
    %s
    %s`, l.protocol, cmp.Or(o.hotKeys, "mode: copy"), o.pool, servers))

	source := "routing_file: " + routingFile
	if o.etcd && routingErr == nil {
		var addr string
		addr, routingErr = l.startEtcd(routingFile)
		source = fmt.Sprintf("etcd: {endpoints: [%q]}", addr)
	}

	var secure string
	var certErr error
	if o.tls {
		secure, certErr = ", tls: {cert_file: tls.pem, key_file: tls.pem}", at.writeCertificate("tls.pem")
	}
	path, err := at.writeFile("cacheproxy.yaml", fmt.Sprintf(`admin: %s
threads: 1
%s
%s
listeners:
  - {protocol: %s, address: %q, pool: main%s}
`, at.admin, source, o.process, l.protocol, at.listen, secure))

	return localserver.Spec{
		Program: cmp.Or(o.program, l.binary),
		Args:    []string{"serve", "--config", path},
		Ready:   localserver.ServesOK("http://" + at.admin + "/readyz"),
	}, errors.Join(routingErr, certErr, err)
}

// writeCertificate puts a self-signed certificate and its key in one file.
func (s site) writeCertificate(name string) error {
	public, private, keyErr := ed25519.GenerateKey(rand.Reader)
	template := &x509.Certificate{NotAfter: time.Now().Add(24 * time.Hour)}
	certificate, certErr := x509.CreateCertificate(rand.Reader, template, template, public, private)
	key, marshalErr := x509.MarshalPKCS8PrivateKey(private)
	_, err := s.writeFile(name, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}))+
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	return errors.Join(keyErr, certErr, marshalErr, err)
}

// adminReply has the fields that the studies read from the admin port.
type adminReply struct {
	Revision int64  `json:"routing_revision"`
	Settled  bool   `json:"settled"`
	Error    string `json:"routing_error"`
}

func fetch[T adminReply | []hotKey](at site, path string) (reply T, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+at.admin+path, nil)
	if err != nil {
		return reply, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return reply, err
	}
	defer response.Body.Close()
	return reply, json.NewDecoder(response.Body).Decode(&reply)
}

type hotKey struct{ Copies int }
