import sys

import django
from check import HOST, PORT, USERS, about_an_hour, equal
from django.conf import settings

backend = sys.argv[1]
on_redis = backend.startswith("django_redis")
location = f"redis://{HOST}:{PORT}/0" if on_redis else f"{HOST}:{PORT}"
settings.configure(SECRET_KEY="test", CACHES={"default": {"BACKEND": backend, "LOCATION": location}})
django.setup()

# These read the settings as they are imported.
from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache

cache.set_many(USERS, 3600)
equal(cache.get_many([*USERS, "absent"]), USERS)
equal(cache.get_or_set("page", {"title": "Home"}), {"title": "Home"})
equal((cache.add("page", "other"), cache.get("page")), (False, {"title": "Home"}))
cache.set("visits", 1)
equal((cache.incr("visits", 5), cache.decr("visits")), (6, 5))
equal((cache.touch("page", 3600), cache.touch("absent")), (True, False))
cache.delete_many(["user:1", "user:2", "user:3"])
equal(len(cache.get_many(USERS)), len(USERS) - 3)

session = SessionStore()
session["user"] = 7
session.save()
equal(SessionStore(session.session_key)["user"], 7)

if on_redis:
    about_an_hour(cache.ttl("user:7"))
    about_an_hour(cache.ttl("page"))
    with cache.lock("report"):
        equal(cache.lock("report").acquire(blocking=False), False)
    equal(cache.delete_pattern("user:1*"), 10)
    equal(len(set(cache.iter_keys("user:*"))), len(USERS) - 13)

cache.clear()
equal(cache.get_many([*USERS, "page"]), {})
print("done")
