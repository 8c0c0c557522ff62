import threading

import redis
from check import HOST, PORT, USERS, about_an_hour, equal

r = redis.Redis(HOST, PORT)

# The default pipeline is one MULTI, here over unrelated keys.
pipe = r.pipeline()
for key, value in USERS.items():
    pipe.set(key, value, ex=3600).get(key)
equal(pipe.execute(), [reply for value in USERS.values() for reply in (True, value)])
equal(r.mget([*USERS, "absent"]), [*USERS.values(), None])
about_an_hour(r.ttl("user:7"))
equal({key.decode() for key in r.scan_iter("user:*")}, set(USERS))
equal(r.dbsize(), len(USERS))

r.set("stock", 10)
seen = []


def sell_one(tx):
    seen.append(int(tx.get("stock")))
    if len(seen) == 1:
        r.set("stock", 5)  # on another connection, so the first try must fail
    tx.multi()
    tx.set("stock", seen[-1] - 1)


r.transaction(sell_one, "stock")
equal((seen, r.get("stock")), ([10, 5], b"4"))

length = r.register_script("return #redis.call('GET', KEYS[1])")
equal([length([key]) for key in USERS], [len(value) for value in USERS.values()])

with r.lock("report", timeout=3600):
    equal(r.lock("report").acquire(blocking=False), False)
equal(r.exists("report"), 0)

threading.Thread(target=r.rpush, args=("jobs", "resize")).start()
equal(r.blpop("jobs", 30), (b"jobs", b"resize"))

news = r.pubsub()
news.psubscribe("news.*")
equal(news.get_message(timeout=30)["type"], "psubscribe")
r.publish("news.sport", "goal")
equal(
    news.get_message(timeout=30),
    {"type": "pmessage", "pattern": b"news.*", "channel": b"news.sport", "data": b"goal"},
)

equal(r.delete(*USERS), len(USERS))
print("done")
