require "redis"

def equal(got, want)
  raise "got #{got.inspect}, want #{want.inspect}" unless got == want
end

def connect = Redis.new(host: ARGV[0], port: ARGV[1].to_i)

redis = connect
other = connect
users = (0...30).to_h { |i| ["user:#{i}", "name #{i}"] }

equal redis.pipelined { |pipe| users.each { |key, name| pipe.set(key, name, ex: 3600) } }, ["OK"] * 30
equal redis.mget(*users.keys, "absent"), [*users.values, nil]
equal redis.ttl("user:7").between?(3400, 3600), true
equal redis.scan_each(match: "user:*").to_a.uniq.sort, users.keys.sort
equal redis.info["redis_version"].to_i >= 7, true

equal redis.multi { |tx| tx.incr("orders"); tx.expire("orders", 3600) }, [1, true]
lost_race = redis.watch("orders") do
  other.incr("orders")
  redis.multi { |tx| tx.set("orders", 0) }
end
equal [lost_race, redis.get("orders")], [nil, "2"]

sha = redis.script(:load, "return redis.call('GET', KEYS[1])")
equal users.keys.map { |key| redis.evalsha(sha, keys: [key]) }, users.values

producer = Thread.new { other.lpush("jobs", "resize") }
equal redis.brpop("jobs", timeout: 30), %w[jobs resize]
producer.join

received = []
redis.subscribe("news") do |on|
  on.subscribe { other.publish("news", "hello") }
  on.message do |channel, text|
    received << [channel, text]
    redis.unsubscribe
  end
end
equal received, [%w[news hello]]

equal redis.del(*users.keys), 30
equal redis.quit, "OK"
puts "done"
