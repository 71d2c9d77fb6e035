"""One home, driven through the program that the wheel has installed."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
PROGRAM = Path(sys.executable).with_name("runyard")
# Only a failing test waits this long.
TIMEOUT = 60

# For a job's shell: `log KEY VALUE STEP`, `param KEY VALUE`, and `gate NAME`, which waits for `Yard.open`.
TOOLS = r"""
post() {
    curl -sSf --noproxy '*' -o /dev/null -H "authorization: Bearer $MLFLOW_TRACKING_TOKEN" \
        "$MLFLOW_TRACKING_URI/api/2.0/mlflow/runs/$1" -d "{\"run_id\": \"$MLFLOW_RUN_ID\", $2}"
}
log() { post log-metric "\"key\": \"$1\", \"value\": $2, \"step\": ${3:-0}, \"timestamp\": $(date +%s%3N)"; }
param() { post log-parameter "\"key\": \"$1\", \"value\": \"$2\""; }
gate() { until [ -e "$GATES/$1" ]; do sleep 0.05; done; }
"""


def wait_for(what, find):
    deadline = time.monotonic() + TIMEOUT
    while not (found := find()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


class Yard:
    def __init__(self, root):
        self.root = Path(root)
        # With no engine, no test can reach a registry.
        self.variables = {
            "RUNYARD_HOME": str(self.root / "home"),
            "DOCKER_HOST": f"unix://{self.root}/no-engine.sock",
            "GATES": str(self.root),
        }
        self.write("home/config.toml", "sample_seconds = 1\n[channels]\n'*' = 'conda-forge'")

    @property
    def environment(self):
        return {key: value for key, value in os.environ.items() if not key.startswith("RUNYARD_")} | self.variables

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def text(self, command, file=None):
        arguments = [PROGRAM, *command.split(), *(["-f", "-"] if file else [])]
        done = subprocess.run(
            arguments, input=json.dumps(file), env=self.environment, cwd=self.root, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def __call__(self, command, file=None):
        return json.loads(self.text(command, file) or "null")

    def program(self, script):
        """The keys of a job or a component that runs a shell script."""
        tools = self.write("tools.sh", TOOLS)
        variables = {"GATES": str(self.root)}
        return {"command": f". '{tools}'\n{script}", "environment": "host", "environment_variables": variables}

    def submit(self, name, script, **keys):
        return self("job create", {"name": name, **self.program(script), **keys})

    def complete(self, name, script, **keys):
        self.submit(name, script, **keys)
        return self(f"job wait -n {name}")

    def open(self, gate):
        self.write(gate, "")

    @property
    def url(self):
        return f"http://{(self.root / 'home/listen').read_text()}"

    @property
    def token(self):
        return (self.root / "home/token").read_text().strip()

    def http(self, path, body=None, **headers):
        """The status, the headers and the body."""
        request = urllib.request.Request(self.url + path, body, headers)
        try:
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            return reply.status, reply.headers, reply.read().decode()

    def post(self, path, request):
        status, _, body = self.http(path, json.dumps(request).encode(), authorization=f"Bearer {self.token}")
        assert status == 200, body
        return json.loads(body.partition("\n")[0])

    def call(self, method, **request):
        return self.post(f"/ui/call/{method}", request)["reply"]

    def track(self, name, metrics=None, params=None):
        """A run of an MLflow client. A metric is a list of values."""
        run = self.post("/api/2.0/mlflow/runs/create", {"experiment_id": "0", "run_name": name})["run"]["info"][
            "run_id"
        ]
        points = [
            {"key": key, "value": value, "step": step, "timestamp": step}
            for key, values in (metrics or {}).items()
            for step, value in enumerate(values)
        ]
        pairs = [{"key": key, "value": value} for key, value in (params or {}).items()]
        self.post("/api/2.0/mlflow/runs/log-batch", {"run_id": run, "params": pairs})
        for start in range(0, len(points), 1000):
            self.post("/api/2.0/mlflow/runs/log-batch", {"run_id": run, "metrics": points[start : start + 1000]})
        return run

    def is_serving(self):
        return subprocess.run([PROGRAM, "server", "status"], env=self.environment, capture_output=True).returncode == 0

    def kill_scheduler(self):
        os.kill(self("server status")["pid"], signal.SIGKILL)
        wait_for("the scheduler to die", lambda: not self.is_serving())

    def start_scheduler(self):
        self("compute list")

    def close(self):
        self.start_scheduler()
        self("server stop --force")
