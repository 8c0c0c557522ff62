from check import HOST, PORT, USERS, equal
from pymemcache.client.base import Client

c = Client((HOST, PORT))  # writes with noreply

equal(c.set_many(USERS, expire=3600), [])
equal(c.get_many([*USERS, "absent"]), USERS)

value, token = c.gets("user:1")
equal((c.cas("user:1", b"first", token), c.cas("user:1", b"second", token)), (True, False))
c.append("user:1", b"!")
c.add("user:1", b"ignored")
equal(c.get("user:1"), b"first!")

c.set("visits", 1)
equal((c.incr("visits", 5), c.decr("visits", 2), c.incr("absent", 1)), (6, 4, None))
c.touch("visits", -1)
c.delete_many(["user:2", "user:3"])
equal(c.get_many(["visits", "user:2", "user:3"]), {})

equal(c.version()[:1].isdigit(), True)
equal(c.stats()[b"curr_connections"] > 0, True)
c.flush_all()
equal(c.get_many(USERS), {})
c.quit()
print("done")
