"""Usage: CALLS POINTS. Prints the seconds for that many single calls, for batches of the points, and to read those."""

import json
import os
import sys
import time

from mlflow import MlflowClient
from mlflow.entities import Metric

calls, points = map(int, sys.argv[1:])
client = MlflowClient()
run = os.environ.get("MLFLOW_RUN_ID") or client.create_run("0").info.run_id
metrics = [Metric("batched", 1 / (step + 1), 1_700_000_000_000, step) for step in range(points)]
client.log_metric(run, "warm-up", 0)

times = [time.perf_counter()]
for step in range(calls):
    client.log_metric(run, "single", 1 / (step + 1), step=step)
times.append(time.perf_counter())
for start in range(0, points, 1000):
    client.log_batch(run, metrics[start : start + 1000])
times.append(time.perf_counter())
history = client.get_metric_history(run, "batched")
times.append(time.perf_counter())

assert sorted((point.step, point.value) for point in history) == [(point.step, point.value) for point in metrics]
print(json.dumps([end - start for start, end in zip(times, times[1:])]))
