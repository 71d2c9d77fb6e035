"""A scheduler for one parallel step, which starts the real programs and serves their calls on loopback."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

PROGRAM = str(Path(__file__).parents[1] / "programs/parallel.py")
TIMEOUT_SECONDS = 60
PRELUDE = """\
import os, signal, subprocess, sys, time
from pathlib import Path
OUT = Path(os.environ.get("AZURE_ML_OUTPUT_out", "."))
def first_time(label):
    return not os.path.exists(label) and not Path(label).touch()
def append(name, text):
    with open(OUT / name, "a") as file:
        file.write(text)
"""


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Scheduler:
    """Slot s of n gets the mini-batches s, s + n, ..., so that a test knows which process runs which."""

    def __init__(self, folder):
        self.folder, self.out, self.code = folder, folder / "out", folder / "code"
        for name in ("code", "in", "out", "tmp"):
            (folder / name).mkdir()
        self.step = {
            "entry_script": "score.py",
            "input": "data",
            "processes": 1,
            "keeps_rows": True,
            "outputs": ["out"],
        }
        self.variables = {}
        self.max_tries = 2
        self.refusal = None
        self.drops_replies = False
        self.reports, self.digests, self.stored = [], set(), {}
        self._tries, self._ended, self._replies, self._dropped, self._workers = {}, {}, {}, set(), []
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.scheduler = self
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        for worker in self._workers:
            worker.kill()
            worker.wait()
        self._server.shutdown()
        self._server.server_close()

    def given(self, script, files="abcd", **step):
        (self.code / "score.py").write_text(PRELUDE + textwrap.dedent(script))
        for name in files:
            path = self.folder / "in" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(files[name] if isinstance(files, dict) else name)
        self.step.update(step)

    def start(self, *arguments):
        variables = {
            **os.environ,
            "RUNYARD_PARALLEL": json.dumps(self.step),
            "AZURE_ML_INPUT_DATA": str(self.folder / "in"),
            "AZURE_ML_OUTPUT_out": str(self.out),
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{self._server.server_port}",
            "MLFLOW_TRACKING_TOKEN": "token",
            "MLFLOW_EXPERIMENT_ID": "7",
            "AZUREML_RUN_ID": f"run{len(self._workers)}",
            "TMPDIR": str(self.folder / "tmp"),
            **self.variables,
        }
        self._replies.clear()
        with open(self.folder / "log", "wb") as log:
            command = [sys.executable, PROGRAM, *arguments]
            self._workers.append(subprocess.Popen(command, cwd=self.code, env=variables, stdout=log, stderr=log))
        return self._workers[-1]

    def finish(self, *arguments, code=0):
        status = self.start(*arguments).wait(TIMEOUT_SECONDS)
        log = (self.folder / "log").read_text()
        assert status == code, log
        return log

    def collect(self, append_row_to="rows.txt", code=0):
        results = self.folder / "results"
        shutil.rmtree(results, ignore_errors=True)
        results.mkdir()
        for (run, name, file), body in self.stored.items():
            first, second = name.split(".")
            if first == "end" or self._ended.get(int(first)) == int(second):
                folder = results / (f"end.{run}.{second}" if first == "end" else first)
                folder.mkdir()
                (folder / file).write_bytes(body)
        return self.finish("collect", str(results), *([append_row_to] if self.step["keeps_rows"] else []), code=code)

    def run(self, *arguments):
        return self.finish("work", *arguments) + self.collect()

    def run_to_failure(self):
        """The reason that collecting gives."""
        self.finish("work")
        reason = self.collect(code=1).splitlines()[-1]
        assert len(reason) <= 300
        return reason

    def rows(self):
        return (self.code / "outputs/rows.txt").read_text().splitlines()

    def files(self):
        files = [path for path in self.out.rglob("*") if path.is_file() and not path.is_symlink()]
        return {str(path.relative_to(self.out)): path.read_text() for path in files}

    def links(self):
        return {str(path.relative_to(self.out)): os.readlink(path) for path in self.out.rglob("*") if path.is_symlink()}

    def failures(self):
        return [
            (report["number"], report["failed_items"], report["error"]) for report in self.reports if report["error"]
        ]

    def answer(self, path, body):
        """None breaks the connection after the call has had its effect."""
        with self._lock:
            if self.refusal:
                return 400, {"error_code": "INVALID_PARAMETER_VALUE", "message": self.refusal}
            call = (path, body)
            if call not in self._replies:
                is_lease = path == "/api/2.0/mlflow/runyard/next-mini-batch"
                self._replies[call] = self._lease(json.loads(body)) if is_lease else self._store(path, body)
            if self.drops_replies and call not in self._dropped:
                self._dropped.add(call)
                return None
            return 200, self._replies[call]

    def _store(self, path, body):
        run, _, rest = path.partition("/api/2.0/mlflow-artifacts/artifacts/7/")[2].partition("/artifacts/mini_batches/")
        self.stored[(run, *rest.split("/", 1))] = body
        return {}

    def _lease(self, request):
        self.digests.add(request["digest"])
        finished = request["finished"]
        if finished:
            self.reports.append(finished)
            if not finished["error"] or finished["try"] >= self.max_tries:
                self._ended[finished["number"]] = finished["try"]
        for number in range(request["slot"], request["total"], self.step["processes"]):
            if number not in self._ended:
                self._tries[number] = self._tries.get(number, 0) + 1
                return {"number": number, "try": self._tries[number]}
        return {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.headers["Authorization"] == "Bearer token"
        answer = self.server.scheduler.answer(unquote(self.path), self.rfile.read(int(self.headers["Content-Length"])))
        if answer:
            body = json.dumps(answer[1]).encode()
            self.send_response(answer[0])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
