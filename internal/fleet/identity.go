package fleet

import (
	"crypto/rand"
	"os"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// NewMember describes this process. admin is a TCP address that it has bound
// and will hold until it has left the fleet.
func NewMember(admin string, needs []plan.Need) plan.Member {
	host, err := os.Hostname()
	if err != nil {
		host = "proxy"
	}
	return plan.Member{ID: host + "-" + nonce(), Host: host, Admin: admin, AdminSocket: seat(host, admin), Level: plan.Level, Needs: needs}
}

// seat names the admin socket. A host name would not do, as containers and
// cloned machines share them; but within one boot and one network namespace the
// kernel gives an address to one process only. Without /proc there is no seat.
func seat(host, admin string) string {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return ""
	}
	namespace, err := os.Readlink("/proc/self/ns/net")
	if err != nil {
		return ""
	}
	return strings.Join([]string{host, strings.TrimSpace(string(boot)), namespace, admin}, " ")
}

func nonce() string { return strings.ToLower(rand.Text()[:10]) }
