package mysql

import (
	"net/url"
	"testing"
)

func FuzzURL(f *testing.F) {
	f.Add("p@ss/w:rd?#%")
	f.Add("user:password@tcp(db)/shop?charset=utf8")
	f.Fuzz(func(t *testing.T, text string) {
		if l, err := parseURL(text); err == nil && (l.user == "" || l.address == "") {
			t.Errorf("%q gave %+v", text, l)
		}
		escaped := url.URL{Scheme: "mysql", User: url.UserPassword("me", text), Host: "db", Path: "/shop"}
		if l, err := parseURL(escaped.String()); l != (login{"me", text, "db:3306", "shop"}) {
			t.Errorf("%s gave %+v, %v", &escaped, l, err)
		}
	})
}
