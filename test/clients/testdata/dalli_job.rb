require "dalli"

def equal(got, want)
  raise "got #{got.inspect}, want #{want.inspect}" unless got == want
end

Dalli.logger.level = Logger::WARN
login = ENV["CACHE_USER"].to_s.empty? ? {} : { username: ENV["CACHE_USER"], password: ENV["CACHE_PASSWORD"] }
cache = Dalli::Client.new(ARGV.join(":"), login)
users = (0...30).to_h { |i| ["user:#{i}", "name #{i}"] }

cache.multi { users.each { |key, name| cache.set(key, name, 3600) } }
equal cache.get_multi(*users.keys, "absent"), users

page = { title: "Home", body: "x" * 200_000 }
equal [!!cache.add("home page", page), !!cache.add("home page", "other"), cache.get("home page")], [true, false, page]
long = "a key that Dalli cuts short " * 20
equal [cache.fetch(long) { 1 }, cache.fetch(long) { 2 }, cache.get_multi(long).values], [1, 1, [1]]

token = cache.set("user:1", "first")
equal [!!cache.set_cas("user:1", "second", token), !!cache.set_cas("user:1", "third", token)], [true, false]
equal [!!cache.cas("user:1") { |name| name.upcase }, cache.get("user:1")], [true, "SECOND"]
equal [cache.incr("visits", 5), cache.incr("visits", 5, 3600, 1), cache.incr("visits", 5), cache.decr("visits")], [nil, 1, 6, 5]
equal [cache.touch("user:2", 60), cache.touch("absent", 60), cache.gat("user:2", 60)], [true, nil, "name 2"]
cache.set("log", "b", 0, raw: true)
equal [cache.append("log", "c"), cache.prepend("log", "a"), cache.get("log")], [true, true, "abc"]
equal [cache.delete("log"), cache.get("log")], [true, nil]

equal cache.version.values.map(&:to_i), [1]
equal cache.stats.values.first["curr_connections"].to_i.positive?, true
cache.flush
equal cache.get_multi(*users.keys), {}
cache.close
puts "done"
