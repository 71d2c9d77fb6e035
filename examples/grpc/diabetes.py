"""Trains on the diabetes data over gRPC. Its arguments are the scheduler's URL and the folder of train.py."""

import json
import os
import sys
import uuid
from pathlib import Path

import grpc
from blake3 import blake3

from runyard.v1.assets_pb2 import DATA_TYPE_URI_FILE, AssetRef
from runyard.v1.blobs_pb2 import BlobChunk, Content, File, Manifest
from runyard.v1.blobs_pb2_grpc import BlobsStub
from runyard.v1.computes_pb2 import ComputeSpec, GetComputeRequest, PutComputeRequest
from runyard.v1.computes_pb2_grpc import ComputesStub
from runyard.v1.job_pb2 import CommandJob, DataInput, Input, JobEnvironment, JobSpec
from runyard.v1.runs_pb2 import (
    RUN_STATUS_COMPLETED,
    FollowRunRequest,
    ListRunFilesRequest,
    ReadMetricsRequest,
    SubmitRunRequest,
)
from runyard.v1.runs_pb2_grpc import RunsStub

CLUSTER = "cpu-cluster"
TOKEN = [("authorization", f"Bearer {os.environ['RUNYARD_TOKEN']}")]


def get_or_create_cluster(computes: ComputesStub) -> None:
    try:
        computes.GetCompute(GetComputeRequest(name=CLUSTER), metadata=TOKEN)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.NOT_FOUND:
            raise
        spec = ComputeSpec(name=CLUSTER, size="Standard_DS3_v2", max_instances=2, idle_seconds_before_scale_down=60)
        computes.PutCompute(PutComputeRequest(compute=spec), metadata=TOKEN)


def upload(blobs: BlobsStub, folder: Path) -> Content:
    """The scripts are small, so each is one chunk."""
    scripts = {path.name: path.read_bytes() for path in sorted(folder.glob("*.py"))}
    files = [File(path=name, size=len(data), hash=blake3(data).hexdigest()) for name, data in scripts.items()]
    manifest = Manifest(files=files).SerializeToString()
    chunks = [BlobChunk(hash=blake3(data).hexdigest(), data=data, last=True) for data in [*scripts.values(), manifest]]
    blobs.UploadBlobs(iter(chunks), metadata=TOKEN)
    return Content(manifest=chunks[-1].hash)


def train(runs: RunsStub, code: Content) -> str:
    command = CommandJob(
        command="python train.py --data ${{inputs.data}}",
        code=code,
        environment=JobEnvironment(asset=AssetRef(name="diabetes-sklearn")),
        inputs={"data": Input(data=DataInput(type=DATA_TYPE_URI_FILE, asset=AssetRef(name="diabetes")))},
    )
    job = JobSpec(experiment_name="diabetes", compute=CLUSTER, command=command)
    run = runs.SubmitRun(SubmitRunRequest(job=job, idempotency_key=uuid.uuid4().hex), metadata=TOKEN)
    for event in runs.FollowRun(FollowRunRequest(name=run.name), metadata=TOKEN):
        if event.HasField("log"):
            sys.stderr.buffer.write(event.log.data)
            sys.stderr.flush()
        else:
            run = event.run
            print(run.reason, file=sys.stderr)
    if run.status != RUN_STATUS_COMPLETED:
        sys.exit(f"{run.name} did not complete")
    return str(run.name)


def main(url: str, folder: str) -> None:
    with grpc.insecure_channel(url.removeprefix("http://"), [("grpc.enable_http_proxy", 0)]) as channel:
        runs = RunsStub(channel)
        get_or_create_cluster(ComputesStub(channel))
        name = train(runs, upload(BlobsStub(channel), Path(folder)))
        metrics: dict[str, list[float]] = {}
        for series in runs.ReadMetrics(ReadMetricsRequest(name=name), metadata=TOKEN):
            metrics.setdefault(series.name, []).extend(point.value for point in series.points)
        files = [file.path for file in runs.ListRunFiles(ListRunFilesRequest(name=name), metadata=TOKEN)]
    print(json.dumps({"metrics": metrics, "files": files}, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
