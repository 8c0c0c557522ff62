// Command invalidatorbench measures the invalidator, with a real database, proxy and
// Redis on loopback. It needs Linux.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gomodule/redigo/redis"
	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/test/database"
)

var (
	binary   = flag.String("binary", "bin/cacheproxy", "the cacheproxy `program`")
	kinds    = flag.String("databases", "postgres,mariadb", "a `list` of postgres, mariadb and mysql")
	backlog  = flag.Int("backlog", 500_000, "`rows` to catch up with")
	rate     = flag.Int("rate", 5000, "`rows` a second while latency is measured")
	duration = flag.Duration("duration", 20*time.Second, "how long latency is measured")
	perTx    = flag.Int("transaction", 10, "`rows` in each transaction, but for the large one")
	large    = flag.Int("large", 5_000_000, "`rows` in the large transaction")
)

func main() {
	flag.Parse()
	if min(*backlog, *rate, *large) < *perTx || *perTx < 1 || *duration < time.Second {
		fmt.Fprintln(os.Stderr, "each count must be at least -transaction, and -duration at least 1s")
		os.Exit(2)
	}
	fmt.Println("| Database | Catching up, rows/s | Rows/s written | Commit to delete, median | p99 | Large transaction, rows/s | Peak memory |\n|---|---|---|---|---|---|---|")
	for kind := range strings.SplitSeq(*kinds, ",") {
		if err := measure(kind); err != nil {
			fmt.Fprintf(os.Stderr, "%s: %v\n", kind, err)
			os.Exit(1)
		}
	}
}

func measure(kind string) error {
	l := &lab{}
	defer l.close()
	if err := l.open(kind); err != nil {
		return err
	}
	delays, written, err := l.latency()
	if err != nil {
		return err
	}
	speed, err := l.catchUp(*backlog, *perTx)
	if err != nil {
		return err
	}
	largeSpeed, err := l.catchUp(*large, *large)
	if err != nil {
		return err
	}
	peak, err := l.peakMemory()
	quantile := func(q float64) float64 { return delays[int(q*float64(len(delays)-1))].Seconds() * 1000 }
	fmt.Printf("| %s | %.0f | %.0f | %.1f ms | %.1f ms | %.0f | %d MiB |\n", kind, speed, written, quantile(0.5), quantile(0.99), largeSpeed, peak>>20)
	return err
}

// insert commits the rows with the next ids.
func (l *lab) insert(rows int) error {
	first, last := l.rows+1, l.rows+rows
	source := fmt.Sprintf("generate_series(%d, %d) seq", first, last)
	switch l.server.Kind {
	case database.MariaDB:
		source = fmt.Sprintf("seq_%d_to_%d", first, last)
	case database.MySQL:
		source = fmt.Sprintf("(WITH RECURSIVE s(seq) AS (SELECT %d UNION ALL SELECT seq + 1 FROM s WHERE seq < %d) SELECT seq FROM s) s", first, last)
	}
	l.rows = last
	_, err := l.db.Query("INSERT INTO items SELECT seq, 'a name of some usual length', 0 FROM " + source)
	return err
}

// catchUp writes rows while the invalidator is stopped, so that
// the writer takes no CPU from it, and returns how many it then deletes in a second.
func (l *lab) catchUp(rows, perTransaction int) (float64, error) {
	if err := errors.Join(l.invalidator.Signal(syscall.SIGTERM), l.invalidator.Wait(time.Minute)); err != nil {
		return 0, err
	}
	rows -= rows % perTransaction
	for range rows / perTransaction {
		if err := l.insert(perTransaction); err != nil {
			return 0, err
		}
	}
	last := fmt.Sprint("item:", l.rows)
	if _, err := l.cache.Do("SET", last, "old"); err != nil {
		return 0, err
	}
	began := time.Now()
	if err := l.invalidator.Restart(); err != nil {
		return 0, err
	}
	for present := true; present; time.Sleep(10 * time.Millisecond) {
		var err error
		if present, err = redis.Bool(l.cache.Do("EXISTS", last)); err != nil {
			return 0, err
		} else if time.Since(began) > patience {
			return 0, fmt.Errorf("it did not catch up:\n%s", l.invalidator.Log())
		}
	}
	took := time.Since(began)
	return float64(rows) / took.Seconds(), l.awaitDeletes(rows)
}

// latency writes at a steady rate. It times each transaction from when its commit
// returns until Redis announces the delete of its last key.
func (l *lab) latency() (sorted []time.Duration, rowsPerSecond float64, err error) {
	count := int(duration.Seconds() * float64(*rate) / float64(*perTx))
	key := func(i int) string { return fmt.Sprint("item:", (i+1)**perTx) }
	for i := range count {
		if _, err := l.cache.Do("SET", key(i), "old"); err != nil {
			return nil, 0, err
		}
	}
	events, err := l.subscribe()
	if err != nil {
		return nil, 0, err
	}
	closeEvents := sync.OnceFunc(func() { _ = events.Close() })
	defer closeEvents()
	deleted := map[string]time.Time{}
	group, ctx := errgroup.WithContext(context.Background())
	context.AfterFunc(ctx, closeEvents)
	group.Go(func() error {
		for len(deleted) < count {
			switch event := events.ReceiveWithTimeout(time.Minute).(type) {
			case redis.Message:
				if name := string(event.Data); strings.HasPrefix(name, "item:") {
					deleted[name] = time.Now()
				}
			case error:
				return event
			}
		}
		return nil
	})
	committed, began := make([]time.Time, count), time.Now()
	group.Go(func() error {
		for i := range count {
			time.Sleep(time.Until(began.Add(*duration * time.Duration(i) / time.Duration(count))))
			if err := l.insert(*perTx); err != nil {
				return err
			}
			committed[i] = time.Now()
		}
		return nil
	})
	if err := group.Wait(); err != nil {
		return nil, 0, err
	}
	for i, at := range committed {
		sorted = append(sorted, max(0, deleted[key(i)].Sub(at)))
	}
	slices.Sort(sorted)
	return sorted, float64(l.rows) / committed[count-1].Sub(began).Seconds(), nil
}
