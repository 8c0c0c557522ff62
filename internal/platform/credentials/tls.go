package credentials

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// ClientTLS is how the proxy connects to a server.
type ClientTLS struct {
	CAFile     string `yaml:"ca_file"` // if empty, the system's authorities
	CertFile   string `yaml:"cert_file"`
	KeyFile    string `yaml:"key_file"`
	ServerName string `yaml:"server_name"` // if empty, the host of the address
}

// Check wants a certificate and its key together.
func (t ClientTLS) Check(at yamlfile.Position) error {
	if (t.CertFile == "") != (t.KeyFile == "") {
		return at.Errorf("set both cert_file and key_file, or neither")
	}
	return nil
}

// Config returns the settings for one new connection to host.
func (t ClientTLS) Config(k *Keyring, host string) (*tls.Config, error) {
	return t.config(k, host, nil)
}

// PoolTLS is ClientTLS as a routing document names it.
type PoolTLS struct{ ClientTLS }

// Config returns the settings for one new connection, if Vet has no objection.
func (t PoolTLS) Config(k *Keyring, host string) (*tls.Config, error) {
	return t.config(k, host, t.References())
}

func (t ClientTLS) config(k *Keyring, host string, vetted []Reference) (*tls.Config, error) {
	source, err := open(k, "client", vetted, func(files [][]byte) (config *tls.Config, err error) {
		config = &tls.Config{MinVersion: tls.VersionTLS12}
		if config.RootCAs, err = authorities(t.CAFile, files[0]); err == nil && t.CertFile != "" {
			config.Certificates, err = identity(t.CertFile, files[1], files[2])
		}
		return config, err
	}, t.CAFile, t.CertFile, t.KeyFile)
	if err != nil {
		return nil, err
	}
	config := source.Current().Clone()
	if config.ServerName = t.ServerName; t.ServerName == "" {
		config.ServerName = host
	}
	return config, nil
}

// ServerTLS is how a listener meets its clients.
type ServerTLS struct {
	CertFile     string `yaml:"cert_file" required:"true"`
	KeyFile      string `yaml:"key_file" required:"true"`
	ClientCAFile string `yaml:"client_ca_file" notnull:"true"` // if set, a client needs a certificate from it
}

// Open reads the files.
func (t ServerTLS) Open(k *Keyring) (*Source[*tls.Config], error) {
	return open(k, "server", nil, func(files [][]byte) (config *tls.Config, err error) {
		config = &tls.Config{MinVersion: tls.VersionTLS12}
		if t.ClientCAFile != "" {
			config.ClientAuth = tls.RequireAndVerifyClientCert
		}
		if config.ClientCAs, err = authorities(t.ClientCAFile, files[0]); err == nil {
			config.Certificates, err = identity(t.CertFile, files[1], files[2])
		}
		return config, err
	}, t.ClientCAFile, t.CertFile, t.KeyFile)
}

func authorities(path string, text []byte) (pool *x509.CertPool, err error) {
	if path != "" {
		if pool = x509.NewCertPool(); !pool.AppendCertsFromPEM(text) {
			err = fmt.Errorf("%s holds no PEM certificate", path)
		}
	}
	return pool, err
}

func identity(path string, certificate, key []byte) ([]tls.Certificate, error) {
	pair, err := tls.X509KeyPair(certificate, key)
	if err != nil {
		return nil, fmt.Errorf("%s and its key: %w", path, err)
	}
	return []tls.Certificate{pair}, nil
}
