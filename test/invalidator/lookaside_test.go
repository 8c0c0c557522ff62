package invalidator_test

import (
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/test/database"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// lookAside runs the same application on a pool with no fence and on one with a
// fence. It goes on until the first has shown the fault often, so that the second,
// which gets as many rounds, has had every chance to.
func lookAside(r *rig) {
	const rows = 40
	r.sql("CREATE TABLE items (id int PRIMARY KEY, n int)")
	for id := range rows {
		r.sql(fmt.Sprintf("INSERT INTO items VALUES (%d, 0)", id))
	}
	rounds, differing := 0, 0
	plain := r.newApplication("main", rows)
	testbed.Eventually(r.T, "stale values with no fence", func() bool {
		_, stale := plain.round(uint64(rounds))
		rounds, differing = rounds+1, differing+stale
		return differing >= 10
	})
	r.follower.Kill()
	fenced, compared := r.newApplication("fenced", rows), 0
	for round := range rounds + 1 {
		cached, stale := fenced.round(uint64(round))
		if compared += cached; stale > 0 {
			r.Errorf("round %d: %d of %d cached values differ from their rows", round, stale, cached)
		}
	}
	if r.Logf("%d rounds: %d values differed with no fence; %d were compared with one", rounds, differing, compared); compared == 0 {
		r.Error("nothing was cached with the fence, so this tests nothing")
	}
}

type application struct {
	*rig
	rows    int
	readers []reader
	writers []*database.Conn
}

type reader struct {
	db    *database.Conn
	cache *testbed.RedisConn
}

func (r *rig) newApplication(pool string, rows int) *application {
	r.target, r.cache = "protocol: redis, address: "+r.proxy.Addr(pool), testbed.DialRedis(r.T, r.proxy.Addr(pool))
	r.start(items)
	a := &application{rig: r, rows: rows, writers: []*database.Conn{r.dial(r.name), r.dial(r.name)}}
	for range 8 {
		a.readers = append(a.readers, reader{r.dial(r.name), testbed.DialRedis(r.T, r.proxy.Addr(pool))})
	}
	return a
}

func (a *application) key(id int) string { return fmt.Sprint(a.name, ":item:", id) }

// round takes the rows in turn. For each, readers and writers start together and
// pause at random. A later write would hide a stale value, so there are few.
func (a *application) round(seed uint64) (cached, stale int) {
	a.sql("UPDATE items SET n = n + 1")
	a.drain()
	random := rand.New(rand.NewPCG(seed, 0))
	pause := func(most int) time.Duration { return time.Duration(random.IntN(most)) * time.Millisecond }
	for first := 0; first < a.rows; first += len(a.readers) / 2 {
		var group errgroup.Group
		for i, reader := range a.readers {
			id, before, between := first+i/2, pause(10), pause(40)
			group.Go(func() error { time.Sleep(before); return reader.load(a.key(id), id, between) })
		}
		for i, writer := range a.writers {
			id, before := first+i, pause(15)
			group.Go(func() error {
				time.Sleep(before)
				_, err := writer.Query(fmt.Sprint("UPDATE items SET n = n + 1 WHERE id = ", id))
				return err
			})
		}
		must(a.T, group.Wait())
	}
	a.drain()
	for id, row := range a.sql("SELECT n FROM items ORDER BY id") {
		if value := a.cache.Do("GET", a.key(id)); !value.Null {
			if cached++; value.Text != row {
				stale++
			}
		}
	}
	return cached, stale
}

func (r reader) load(key string, id int, pause time.Duration) error {
	if reply, err := r.cache.Try("GET", key); err != nil || !reply.Null {
		return err
	}
	row, err := r.db.Query(fmt.Sprint("SELECT n FROM items WHERE id = ", id))
	if err != nil {
		return err
	}
	time.Sleep(pause)
	_, err = r.cache.Try("SET", key, row[0])
	return err
}
