package admin

// Why a pool's requests are not its servers'. The page shows each term, and what is left
// over as the features' own steps: fills, copies, replicas' writes and so on.

// A Term is a counter that tells some of the difference.
type Term struct {
	Metric string `json:"metric"`
	Words  string `json:"words"`
	// Sign is 1 for clients' requests that no server of the pool got, and -1 for
	// requests that servers got besides.
	Sign int `json:"sign"`
}

var terms = []Term{
	{"hotkey_coalesced_reads_total", "merged with another read", 1},
	{"hotkey_combined_requests_total", "combined with another request", 1},
	{"near_cache_hits_total", "from the near cache", 1},
	{"local_requests_total", "answered by the proxy", 1},
	{"failover_refused_requests_total", "refused as their server is out", 1},
	{"extra_parts_total", "extra parts of split commands", -1},
}
