"""The stand-in for `azureml.core` loses nothing that a script gives it or reads through it."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest


class Server:
    """Keeps what MLflow's server would."""

    def __init__(self):
        self.files, self.tags, self.sources = {}, {}, []

    def get(self, route, **_):
        return {"run": {"info": {"artifact_uri": "mlflow-artifacts:/run"}}}

    def post(self, route, **fields):
        self.tags.update((tag["key"], tag["value"]) for tag in fields.get("tags", []))
        if route == "model-versions/create":
            self.sources.append(fields["source"].replace("runs:/id", "run"))
        return {"model_version": {"name": "model", "version": "1"}}

    def upload(self, location, file):
        file.seek(0)
        self.files[location] = file.read().decode()

    def list_folder(self, location):
        parts = {name.partition("/")[:2] for name in self.under(location)}
        return [{"path": name, "is_dir": bool(slash)} for name, slash in parts]

    def under(self, location):
        return {name[len(location) + 1 :]: text for name, text in self.files.items() if name.startswith(f"{location}/")}


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def new_run(server, tmp_path, monkeypatch):
    """Each call gives the run as another process of the job would have it."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "sdk_v1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AZUREML_RUN_ID", "id")
    monkeypatch.setenv("AZURE_ML_INPUT_data", str(tmp_path / "data"))
    from azureml._runyard import job
    from azureml.core import Run

    monkeypatch.setattr(job, "Server", lambda: server)

    def make():
        job.current_job.cache_clear()
        return Run(None, "id")

    return make


def write(files, folder="data"):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def test_a_folder_is_uploaded_through_links_and_past_pipes(new_run, server):
    write({"data/a": "a", "elsewhere/b": "b"}, ".")
    os.symlink("../elsewhere", "data/linked")
    os.mkfifo("data/pipe")
    new_run().upload_folder("all", "data")
    assert server.under("run/all") == {"a": "a", "linked/b": "b"}


def test_a_loop_is_refused_before_anything_is_uploaded(new_run, server):
    write({"a": "a"})
    os.symlink(".", "data/loop")
    with pytest.raises(ValueError, match="Remove the link"):
        new_run().upload_folder("all", "data")
    assert server.files == {}


def test_a_folder_that_cannot_be_listed_is_an_error(new_run, tmp_path):
    write({"a": "a", "locked/b": "b"})
    run, user = new_run(), os.geteuid()
    tmp_path.chmod(0o755)
    os.chmod("data/locked", 0)
    # Root reads everything.
    os.seteuid(user or 65534)
    try:
        with pytest.raises(PermissionError):
            run.upload_folder("all", "data")
    finally:
        os.seteuid(user)
        os.chmod("data/locked", 0o700)


def test_images_of_two_scripts_are_both_kept(new_run, server):
    for text in "ab":
        write({"plot.png": text})
        new_run().log_image("loss", "data/plot.png")
    assert server.under("run/images") == {"loss.png": "a", "loss_1.png": "b"}


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_model_version_has_only_its_own_files(new_run, server, is_absolute):
    for name in "ab":
        write({name: name}, "outputs/model")
        new_run().register_model("model", os.path.abspath("outputs/model") if is_absolute else "outputs/model")
        os.remove(f"outputs/model/{name}")
    assert [server.under(source) for source in server.sources] == [{"a": "a"}, {"b": "b"}]


def test_every_logged_text_is_kept(new_run, server):
    run = new_run()
    for text in "abc":
        run.log("note", text)
    assert server.tags == {"note.0": "a", "note.1": "b", "note": "c"}


def test_fail_fails_the_script(new_run, capsys):
    with pytest.raises(SystemExit, match="1"):
        new_run().fail("no data")
    assert capsys.readouterr().err == "Run.fail: no data\n"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_fail_in_a_thread_fails_the_script(new_run, request, monkeypatch):
    earlier = signal.signal(signal.SIGINT, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    exits = []
    monkeypatch.setattr(os, "_exit", exits.append)
    thread = threading.Thread(target=new_run().fail)
    thread.start()
    thread.join()
    assert exits == [1]

    signal.signal(signal.SIGINT, signal.default_int_handler)
    thread, deadline = threading.Thread(target=new_run().fail), time.monotonic() + 60
    with pytest.raises(KeyboardInterrupt):
        thread.start()
        while time.monotonic() < deadline:
            time.sleep(0.01)
    thread.join()


@pytest.mark.parametrize(
    ("files", "columns"),
    [
        ({"a.csv": "id,n\n7,1\n", "b.csv": "id,n\n007,2\n"}, {"id": ["7", "007"], "n": [1, 2]}),
        ({"a.jsonl": '{"id": "007", "modified": 1700000000}\n'}, {"id": ["007"], "modified": [1700000000]}),
        ({"_a.csv": "n\n1\n", "b.csv": "n\n2\n", "_SUCCESS": "", "README.md": "", ".old/c.csv": ""}, {"n": [1, 2]}),
    ],
)
def test_a_table_has_all_its_rows_as_they_were_written(new_run, files, columns):
    write(files)
    assert new_run().input_datasets["data"].to_pandas_dataframe().to_dict("list") == columns


@pytest.mark.parametrize(
    ("files", "error"),
    [
        ({"a.csv": "n\n1\n", "part-00001": "n\n2\n"}, "part-00001 is none of"),
        ({"a.csv": "n\n1\n", "b.csv": "m\n2\n"}, "other columns"),
        ({"a.csv": "n;m\n1;2\n"}, "another delimiter"),
        ({"a.csv": "n,m\n0,2,3\n1,5,6\n"}, "more cells"),
    ],
)
def test_a_table_that_would_be_read_wrongly_is_refused(new_run, files, error):
    write(files)
    with pytest.raises(ValueError, match=error):
        new_run().input_datasets["data"].to_pandas_dataframe()
