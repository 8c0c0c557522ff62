package e2e

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"

	"github.com/cacheproxy/cacheproxy/test/clients"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const goClientScript = `return redis.call("INCRBY", KEYS[1], ARGV[1])`

// wantResult takes a client call's results and returns a check of them.
func wantResult[T any](got T, err error) func(t *testing.T, want T) {
	return func(t *testing.T, want T) {
		t.Helper()
		if err != nil || fmt.Sprint(got) != fmt.Sprint(want) {
			t.Fatalf("got %v, error %v; want %v", got, err, want)
		}
	}
}

// goClientValues has enough keys to reach every shard.
func goClientValues() (keys []string, values map[string]string) {
	values = map[string]string{}
	for i := range 30 {
		values["user:"+strconv.Itoa(i)] = "name " + strconv.Itoa(i)
	}
	return slices.Sorted(maps.Keys(values)), values
}

func TestStockGoRedis(t *testing.T) {
	clients.OnRedis(t, func(t *testing.T, addr string) {
		ctx := t.Context()
		c := redis.NewClient(&redis.Options{Addr: addr})
		defer c.Close()

		keys, values := goClientValues()
		wantResult(c.MSet(ctx, values).Result())(t, "OK")
		wantResult(c.MGet(ctx, "user:1", "absent", "user:2", "user:3").Result())(t, []any{"name 1", nil, "name 2", "name 3"})
		if err := c.Get(ctx, "absent").Err(); !errors.Is(err, redis.Nil) {
			t.Fatalf("a miss gave %v", err)
		}
		var scanned []string
		scan := c.Scan(ctx, 0, "user:*", 0).Iterator()
		for key := range scan.Vals(ctx) {
			scanned = append(scanned, key)
		}
		slices.Sort(scanned)
		wantResult(slices.Compact(scanned), scan.Err())(t, keys)

		_, err := c.TxPipelined(ctx, func(tx redis.Pipeliner) error {
			tx.HSet(ctx, "cart", "apples", 2)
			tx.Expire(ctx, "cart", time.Hour)
			return nil
		})
		wantResult(err == nil, err)(t, true)
		wantResult(c.HGetAll(ctx, "cart").Result())(t, map[string]string{"apples": "2"})
		ttl, err := c.TTL(ctx, "cart").Result()
		wantResult(ttl.Round(10*time.Minute), err)(t, time.Hour)

		addOne := func(meanwhile func()) error {
			return c.Watch(ctx, func(tx *redis.Tx) error {
				n, err := tx.HGet(ctx, "cart", "apples").Int()
				if err != nil {
					return err
				}
				meanwhile()
				_, err = tx.TxPipelined(ctx, func(p redis.Pipeliner) error { return p.HSet(ctx, "cart", "apples", n+1).Err() })
				return err
			}, "cart")
		}
		if err := addOne(func() { c.HSet(ctx, "cart", "apples", 10) }); !errors.Is(err, redis.TxFailedErr) {
			t.Fatalf("a transaction that lost the race gave %v", err)
		}
		if err := addOne(func() {}); err != nil {
			t.Fatal(err)
		}
		wantResult(c.HGet(ctx, "cart", "apples").Int())(t, 11)

		script := redis.NewScript(goClientScript)
		for i, key := range keys {
			wantResult(script.Run(ctx, c, []string{"visits:" + key}, i).Int())(t, i)
		}

		var producer sync.WaitGroup
		producer.Go(func() { c.RPush(ctx, "jobs", "resize") })
		wantResult(c.BLPop(ctx, testbed.Patience, "jobs").Result())(t, []string{"jobs", "resize"})
		producer.Wait()

		subscription := c.Subscribe(ctx, "news")
		defer subscription.Close()
		wantResult(subscription.ReceiveTimeout(ctx, testbed.Patience))(t, &redis.Subscription{Kind: "subscribe", Channel: "news", Count: 1})
		wantResult(c.Publish(ctx, "news", "hello").Result())(t, 1)
		wantResult(subscription.ReceiveTimeout(ctx, testbed.Patience))(t, &redis.Message{Channel: "news", Payload: "hello"})
	})
}

func TestStockRueidis(t *testing.T) {
	clients.OnRedis(t, func(t *testing.T, addr string) {
		ctx := t.Context()
		c, err := rueidis.NewClient(rueidis.ClientOption{InitAddress: []string{addr}})
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		other := testbed.DialRedis(t, addr)
		cached := func(key string) rueidis.RedisResult { return c.DoCache(ctx, c.B().Get().Key(key).Cache(), time.Hour) }

		keys, values := goClientValues()
		if err := errors.Join(slices.Collect(maps.Values(rueidis.MSet(c, ctx, values)))...); err != nil {
			t.Fatal(err)
		}
		for _, key := range keys {
			wantResult(cached(key).ToString())(t, values[key])
			testbed.Eventually(t, key+" to be cached in the client", func() bool { return cached(key).IsCacheHit() })
			other.Want("OK", "SET", key, "renamed")
			testbed.Eventually(t, key+" to be invalidated", func() bool {
				value, _ := cached(key).ToString()
				return value == "renamed"
			})
		}

		for key, value := range values {
			other.Want("OK", "SET", "profile:"+key, value, "EX", "600")
		}
		var profiles []string
		for _, key := range keys {
			profiles = append(profiles, "profile:"+key)
		}
		many, err := rueidis.MGetCache(c, ctx, time.Hour, profiles)
		wantResult(len(many), err)(t, len(keys))
		for _, key := range keys {
			message := many["profile:"+key]
			wantResult(message.ToString())(t, values[key])
			if ttl := message.CacheTTL(); ttl <= 0 || ttl > 600 {
				t.Fatalf("%s is cached for %d s, but the server keeps it for 600", key, ttl)
			}
		}

		script := rueidis.NewLuaScript(goClientScript)
		for i, key := range keys {
			wantResult(script.Exec(ctx, c, []string{"visits:" + key}, []string{strconv.Itoa(i)}).AsInt64())(t, int64(i))
		}

		replies := c.DoMulti(ctx, c.B().Multi().Build(),
			c.B().Incr().Key("orders").Build(), c.B().Incr().Key("orders").Build(), c.B().Exec().Build())
		wantResult(replies[3].AsIntSlice())(t, []int64{1, 2})

		received := make(chan string, 1)
		go func() {
			_ = c.Receive(ctx, c.B().Subscribe().Channel("news").Build(), func(m rueidis.PubSubMessage) { received <- m.Message })
		}()
		testbed.Eventually(t, "a subscriber", func() bool { return other.Do("PUBLISH", "news", "hello").String() == "1" })
		testbed.Eventually(t, "the message", func() bool { return len(received) == 1 })
		wantResult(<-received, nil)(t, "hello")
	})
}
