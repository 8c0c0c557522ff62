import logging

from check import HOST, PORT, USERS, equal
from redis.cluster import RedisCluster

logging.disable()  # it logs each connection that it retries
# Version 4.3.4 fails to copy its own settings if it asks a node that has gone for a
# new map, so it asks only the one that it was given.
r = RedisCluster(HOST, PORT, dynamic_startup_nodes=False)
equal(len(r.get_primaries()), 3)


def work():
    for key, value in USERS.items():
        r.set(key, value)
    pipe = r.pipeline()
    for key in USERS:
        pipe.get(key)
    equal(pipe.execute(), list(USERS.values()))
    equal(r.mget_nonatomic(list(USERS)), list(USERS.values()))
    equal(sorted(key.decode() for key in r.scan_iter("user:*", count=7)), sorted(USERS))
    equal(sorted(key.decode() for key in r.keys("user:*", target_nodes=r.PRIMARIES)), sorted(USERS))
    equal(r.dbsize(target_nodes=r.PRIMARIES), len(USERS))


work()
digest = r.script_load("return redis.call('RENAME', KEYS[1], KEYS[2])")
for key, value in USERS.items():
    equal(r.evalsha(digest, 2, key, f"{{{key}}}:old"), b"OK")
    equal(r.get(f"{{{key}}}:old"), value)
    equal(r.cluster_keyslot(key), r.keyslot(key))

library = "#!lua name=jobs\nredis.register_function('one', function() return 1 end)"
equal(set(r.function_load(library).values()), {b"jobs"})
equal(r.fcall("one", 1, "user:1"), 1)
r.function_delete("jobs")

subscriber = r.pubsub()
subscriber.subscribe("news")
equal(subscriber.get_message(timeout=30)["type"], "subscribe")
equal(r.publish("news", "hello"), 1)
equal(subscriber.get_message(timeout=30)["data"], b"hello")
subscriber.close()

r.flushall()
equal(list(r.scan_iter()), [])

for change in ("join", "stop", "kill"):
    input(change + "\n")
    work()
print("done")
