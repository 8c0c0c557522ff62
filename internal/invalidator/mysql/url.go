package mysql

import (
	"cmp"
	"errors"
	"net"
	"net/url"
	"regexp"
	"strings"
)

type login struct {
	user, password string
	address        string // host:port, or the path of a socket
	database       string
}

// parseURL also takes the form that Go's driver does. No error quotes the text.
func parseURL(text string) (login, error) {
	var l login
	var query string
	if parsed, err := url.Parse(text); err == nil && (parsed.Scheme == "mysql" || parsed.Scheme == "mariadb") && parsed.User != nil && parsed.Fragment == "" {
		l = login{user: parsed.User.Username(), database: strings.TrimPrefix(parsed.Path, "/")}
		l.password, _ = parsed.User.Password()
		if query = parsed.RawQuery; parsed.Hostname() != "" {
			l.address = net.JoinHostPort(parsed.Hostname(), cmp.Or(parsed.Port(), "3306"))
		}
	} else if m := regexp.MustCompile(`^(?:mysql://)?([^:]*)(?::(.*))?@(?:tcp|unix)\((.+)\)/([^?]*)\??(.*)$`).FindStringSubmatch(text); m != nil {
		l, query = login{user: m[1], password: m[2], address: m[3], database: m[4]}, m[5]
		if !strings.ContainsAny(l.address, ":/") {
			l.address += ":3306"
		}
	}
	parameters, err := url.ParseQuery(query)
	l.address = cmp.Or(parameters.Get("socket"), l.address)
	// An @ there is the rest of a password that has a slash.
	if err != nil || l.user == "" || l.address == "" || strings.Contains(l.database, "@") {
		return login{}, errors.New("is not like mysql://user:password@host:3306/database; percent-encode a password's special characters")
	}
	for name := range parameters {
		// To pass over ssl-mode=REQUIRED would send the rows in the clear.
		if name != "socket" && name != "charset" && name != "parseTime" {
			return login{}, errors.New("has a parameter other than socket; for TLS, set source.mysql.tls in the config")
		}
	}
	return l, nil
}
