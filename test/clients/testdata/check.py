import os
import sys

HOST, PORT = sys.argv[-2], int(sys.argv[-1])
LOGIN = {"username": os.environ["CACHE_USER"], "password": os.environ["CACHE_PASSWORD"]} if os.getenv("CACHE_USER") else {}

# Enough keys to reach every shard.
USERS = {f"user:{i}": f"name {i}".encode() for i in range(30)}


def equal(got, want):
    if got != want:
        raise AssertionError(f"got {got!r}, want {want!r}")


def about_an_hour(seconds):
    if not 3400 < seconds <= 3600:
        raise AssertionError(f"got a TTL of {seconds}, want 3600")
