"""Runs Celery tasks on a worker, with the broker in database 1 and the results in 2.

With the argument "tagged", the broker's keys get a hash tag. Otherwise all is at its default.
"""
import subprocess
import sys
import tempfile

import redis
from celery import Celery, chain, chord, group

from check import HOST, PORT, equal

app = Celery("jobs", broker=f"redis://{HOST}:{PORT}/1", backend=f"redis://{HOST}:{PORT}/2")
if "tagged" in sys.argv:
    app.conf.broker_transport_options = {"global_keyprefix": "{celery}"}


@app.task(name="add")
def add(a, b):
    return a + b


@app.task(name="total")
def total(numbers):
    return sum(numbers)


def run_tasks():
    equal(add.delay(1, 2).get(timeout=30), 3)
    equal(add.apply_async((3, 4), priority=9).get(timeout=30), 7)
    equal(chain(add.s(1, 1), add.s(10))().get(timeout=30), 12)
    equal(group(add.s(i, i) for i in range(30))().get(timeout=30), [2 * i for i in range(30)])
    if "tagged" not in sys.argv:  # a chord's transaction has keys in the results, which the tag is not for
        equal(chord(add.s(i, 1) for i in range(10))(total.s()).get(timeout=30), 55)
    equal(len(app.control.ping(timeout=30, limit=1)), 1)

    keys = [list(redis.Redis(HOST, PORT, db).scan_iter()) for db in range(3)]
    equal(keys[0], [])
    equal([any(b"_kombu.binding" in key for key in some) for some in keys[1:]], [True, False])
    equal([any(b"celery-task-meta" in key for key in some) for some in keys[1:]], [False, True])


if sys.argv[1] == "worker":
    app.worker_main(["--quiet", "worker", "--concurrency=2", "--loglevel=WARNING"])
else:
    with tempfile.TemporaryFile("w+") as log:
        worker = subprocess.Popen([sys.executable, sys.argv[0], "worker", *sys.argv[1:]], stdout=log, stderr=log)
        try:
            run_tasks()
        finally:
            worker.terminate()
            worker.wait()
            log.seek(0)
            print(*(line for line in log if "Error" in line or "CROSSSLOT" in line), sep="", end="")
    print("done")
