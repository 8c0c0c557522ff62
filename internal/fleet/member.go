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
	return plan.Member{ID: host + "-" + Nonce(), Host: host, Admin: admin, AdminSocket: adminSocket(host, admin), Level: plan.Level, Needs: needs}
}

// adminSocket names the socket. A host name would not do, as containers and
// cloned machines share them; but within one boot and one network namespace the
// kernel gives an address to one process only. Without /proc it has no name.
func adminSocket(host, admin string) string {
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

// Nonce returns ten random letters and digits.
func Nonce() string { return strings.ToLower(rand.Text()[:10]) }
