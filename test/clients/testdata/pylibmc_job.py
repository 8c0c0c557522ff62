import os

import pylibmc
from check import HOST, LOGIN, PORT, USERS, equal

c = pylibmc.Client([f"{HOST}:{PORT}"], binary="BINARY" in os.environ, **LOGIN)

equal(c.set_multi(USERS, time=3600), [])
equal(c.get_multi([*USERS, "absent"]), USERS)

page = {"title": "Home", "body": "x" * 200_000}
equal((c.add("page", page), c.add("page", "other"), c.get("page")), (True, False, page))
equal((c.replace("user:1", 1), c.touch("page", 3600), c.touch("absent", 3600)), (True, True, False))
c.set("visits", 1)
equal((c.incr("visits", 5), c.decr("visits"), c.get("visits")), (6, 5, 5))
equal((c.delete("visits"), c.delete("visits")), (True, False))

[(_, stats)] = c.get_stats()
equal(int(stats["curr_connections"]) > 0, True)
equal(c.flush_all(), True)
equal(c.get_multi(list(USERS)), {})
c.disconnect_all()
print("done")
