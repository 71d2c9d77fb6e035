"""Usage: CORES JOBS ROUNDS COMMAND... Prints the seconds that each round took, after one that warms up."""

import json
import sys
import time

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

cores, jobs, rounds = map(int, sys.argv[1:4])


class Seen(Exception):
    """Gets out of the stock wait, which would sleep for a second."""


def raise_seen(states):
    raise Seen(states)


def have_finished(client, ids):
    try:
        client.connection.wait_for_jobs(ids, raise_seen)
    except Seen as seen:
        states = seen.args[0].values()
        assert not any(state["failed"] for state in states)
        return all(state["finished"] == state["total"] for state in states)
    raise AssertionError("the wait did not call back")


def time_round(client, count):
    began, ids = time.perf_counter(), []
    for _ in range(count):
        job = Job()
        job.program(sys.argv[4:], stdout=None, stderr=None)
        ids.append(client.submit(job).id)
    while not (have_finished(client, ids[-1:]) and have_finished(client, ids)):
        time.sleep(max(0.0005, (time.perf_counter() - began) / 100))
    return time.perf_counter() - began


with LocalCluster(worker_config=WorkerConfig(cores=cores)) as cluster:
    client = cluster.client()
    time_round(client, 1)
    times = [time_round(client, jobs) for _ in range(rounds)]
print(f"\n{json.dumps(times)}")
