import bmemcached
from check import HOST, LOGIN, PORT, USERS, equal

c = bmemcached.Client([f"{HOST}:{PORT}"], **LOGIN)

equal(c.set_multi(USERS, time=3600), [])
equal(c.get_multi([*USERS, "absent"]), USERS)

page = {"title": "Home", "body": "x" * 200_000}
equal((c.add("home page", page), c.add("home page", "other"), c.get("home page")), (True, False, page))
equal((c.replace("absent", 1), c.replace("user:2", "new"), c.get("user:2")), (False, True, "new"))
_, token = c.gets("user:1")
equal((c.cas("user:1", "first", token), c.cas("user:1", "second", token), c.get("user:1")), (True, False, "first"))
equal((c.incr("visits", 5), c.incr("visits", 5), c.decr("visits", 1)), (0, 5, 4))
equal((c.delete("visits"), c.get("visits")), (True, None))
equal((c.delete_multi(["user:3", "user:4"]), c.get("user:4")), (True, None))

[stats] = c.stats().values()
equal(int(stats["curr_connections"]) > 0, True)
equal(c.flush_all(), True)
equal(c.get_multi(list(USERS)), {})
c.disconnect_all()
print("done")
