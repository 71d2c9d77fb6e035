"""How a worker splits its input, calls the entry script and survives it."""

import os
import re

import pytest
from parallel_harness import is_running, wait_for
from runyard_parallel.machine import usable_cpus

NAMES = "def run(batch):\n    return [Path(file).name for file in batch]\n"


def test_files_come_back_in_order_through_broken_connections(step):
    names = [f"{number:02}" for number in range(23)]
    step.given(NAMES, names, mini_batch_size=2, processes=3)
    step.drops_replies = True
    step.run()
    assert step.rows() == names
    assert len(step.reports) == 12
    assert not os.listdir(step.folder / "tmp")


def test_the_script_is_called_as_in_azure(step):
    script = """
    import argparse, beside
    from azureml_user.parallel_run import EntryScript
    def init():
        global args
        parser = argparse.ArgumentParser()
        parser.add_argument("--out")
        parser.add_argument("--shared")
        args = parser.parse_args()
        EntryScript().logger.info("ready")
    def run(batch, context):
        Path(args.out, Path(batch.pop()).name).write_text(args.shared)
        yield context.minibatch_index
    """
    step.given(script, "ab")
    (step.code / "beside.py").touch()
    shared = f"{step.out}2"
    log = step.finish(
        "work", "--error_threshold", "-1", f"--out={step.out}", "--copy_logs_to_parent=1", "--shared", shared
    )
    assert "ready" in log
    assert step.files() == {}
    step.collect()
    assert step.files() == {"a": shared, "b": shared}
    assert step.rows() == ["0", "1"]


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("raise ValueError('two\\nlines' + 'x' * 900)", "b: ValueError: two linesxx"),
        ("sys.exit(0)", "SystemExit"),
        ("os._exit(0)", "exited with code 0"),
        ("os._exit(3)", "exited with code 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGKILL) if os.fork() else signal.pause()", "SIGKILL"),
        ("return []", "returned 0 of 1"),
    ],
)
def test_a_failed_try_leaves_nothing(step, fault, error):
    step.given(
        f"""
    def run(batch):
        name = Path(batch[0]).name
        (OUT / name).mkdir()
        with open(OUT / "all", "a") as file:
            file.write(name)
        if name == "b" and first_time("b"):
            (OUT / "junk").touch()
            {fault}
        (OUT / name / "done").write_text(name)
        return [name]
    """,
        "abc",
    )
    step.run()
    ((number, failed_items, line),) = step.failures()
    assert (number, failed_items) == (1, 1)
    assert error in line and len(line) <= 500
    assert step.rows() == list("abc")
    assert step.files() == {"all": "abc", "a/done": "a", "b/done": "b", "c/done": "c"}


HANGS_ONCE = """
def run(batch):
    name = Path(batch[0]).name
    with open(OUT / "all", "a") as file:
        file.write(name)
    if name == "c" and first_time("c"):
        helper = subprocess.Popen(["sleep", "60"], start_new_session=True).pid if HELPER else ""
        Path("new").write_text(f"{os.getpid()} {helper}")
        os.rename("new", "pids")
        signal.pause()
    return [name]
"""


def wait_for_the_hung_to_end(step):
    wait_for(lambda: not any(map(is_running, (step.code / "pids").read_text().split())))


def test_a_timeout_kills_the_script_and_its_descendants(step):
    step.given(HANGS_ONCE + "HELPER = True", timeout_seconds=2)
    step.run()
    assert step.failures() == [(2, 1, "c: run() passed its timeout of 2 s (retry_settings.timeout)")]
    assert step.files() == {"all": "abcd"}
    wait_for_the_hung_to_end(step)


@pytest.mark.parametrize(("ending", "code"), [("terminate", 143), ("kill", -9)])
def test_another_worker_takes_over_from_one_that_ended(step, ending, code):
    step.given(HANGS_ONCE + f"HELPER = {ending == 'terminate'}")
    worker = step.start("work")
    wait_for((step.code / "pids").exists)
    getattr(worker, ending)()
    assert worker.wait(30) == code
    wait_for_the_hung_to_end(step)
    os.rename(step.folder / "in", step.folder / "elsewhere")
    step.variables["AZURE_ML_INPUT_data"] = str(step.folder / "elsewhere")
    step.run()
    assert (step.rows(), step.files(), step.failures()) == (list("abcd"), {"all": "abcd"}, [])
    assert len(step.digests) == 1


def test_the_last_try_counts_even_with_too_few_items(step):
    step.given("def run(batch):\n    return [Path(batch[0]).name]", mini_batch_size=3)
    step.run()
    assert [failure[:2] for failure in step.failures()] == [(0, 2), (0, 2)]
    assert step.rows() == ["a", "d"]


@pytest.mark.parametrize("any_number", [False, True])
@pytest.mark.parametrize(("keeps_rows", "failures"), [(False, 0), (True, 2)])
def test_returning_nothing_fails_only_where_rows_are_kept(step, keeps_rows, failures, any_number):
    step.given("def run(batch):\n    pass", "a", keeps_rows=keeps_rows, returns_any_number=any_number)
    step.finish("work")
    assert len(step.failures()) == failures


def test_a_batch_deployment_may_return_no_rows_for_some_mini_batches(step):
    step.given("def run(batch):\n    return [1, 2] if batch[0].endswith('b') else []", returns_any_number=True)
    step.run()
    assert (step.rows(), step.failures()) == (["1", "2"], [])


def test_a_batch_deployment_with_no_result_at_all_fails(step):
    step.given("def run(batch):\n    return []", returns_any_number=True)
    assert "no row for any mini-batch" in step.run_to_failure()


@pytest.mark.parametrize(
    "returned",
    ["[values]", "[(values,)]", "[pd.Series(values)]", "[(pd.Series(values),)]", "pd.DataFrame({'vector': [values]})"],
)
def test_a_long_array_is_written_in_full(step, returned):
    step.given(
        f"import numpy as np, pandas as pd\nvalues = np.arange(1, 1501) / 7\ndef run(batch):\n    return {returned}",
        "a",
    )
    step.run()
    (row,) = step.rows()
    assert list(map(float, re.findall(r"\d+\.\d*(?:e[-+]\d+)?", row))) == [number / 7 for number in range(1, 1501)]


def test_an_arrow_table_gives_its_rows(step):
    step.given("import pyarrow\ndef run(batch):\n    return pyarrow.table({'n': [1, 2], 'word': ['x', 'y']})", "a")
    step.run()
    assert step.rows() == ["1 x", "2 y"]


@pytest.mark.parametrize(
    ("ending", "last_line"),
    [
        ("def shutdown():\n    raise KeyError('flush')", "KeyError: 'flush'"),
        ("def shutdown():\n    os._exit(0)", "exited with code 0"),
        ("import atexit\natexit.register(os.abort)", "SIGABRT"),
        ("import threading\nthreading.Thread(target=threading.Event().wait).start()", "end them in shutdown()"),
    ],
)
def test_a_script_that_does_not_end_well_fails_the_worker(step, ending, last_line):
    step.given(NAMES + ending, "a", timeout_seconds=1)
    assert last_line in step.finish("work", code=1).splitlines()[-1]


@pytest.mark.parametrize(
    ("script", "files", "settings", "last_line"),
    [
        (NAMES + "def init():\n    raise KeyError('model')", "abcd", {"processes": 3}, "KeyError: 'model'"),
        ("import absent", "a", {}, "No module named 'absent'"),
        ("os._exit(4)", "a", {}, "exited with code 4"),
        ("", "a", {}, "no function run"),
        ("async " + NAMES, "a", {}, "is async"),
        (NAMES + "def init():\n    sys.exit(0)", "a", {}, "SystemExit"),
        (NAMES, "a", {"entry_script": "other.py"}, "other.py is not a Python file"),
        (NAMES, "", {}, "has no files or rows"),
        (NAMES, "a", {"partition_keys": ["shop"]}, "`shop` has no value"),
    ],
)
def test_a_step_that_cannot_start_says_why_last(step, script, files, settings, last_line):
    step.given(script, files, **settings)
    assert last_line in step.finish("work", code=1).splitlines()[-1]
    assert not step.digests


def test_a_refusal_ends_the_worker(step):
    step.given(NAMES)
    step.refusal = "the nodes see different inputs"
    assert step.finish("work", code=1).endswith("the nodes see different inputs\n")


@pytest.mark.parametrize(("size", "batches"), [(1, 6), (16, 3), (0, 1)])
def test_a_table_is_split_by_bytes(step, size, batches):
    files = {"MLTable": "paths: [file: t.csv]\ntransformations: [read_delimited]"}
    files["t.csv"] = "n,word\n" + "".join(f"{n},a b {n}\n" for n in range(6))
    step.given("def run(rows):\n    return rows.assign(n=rows.n * 2)", files, is_table=True, mini_batch_size=size)
    step.run()
    assert step.rows() == [f'{n * 2} "a b {n}"' for n in range(6)]
    assert len(step.reports) == batches


def test_a_table_is_partitioned_by_columns(step):
    script = """
    def run(rows, context):
        (OUT / "{shop}-{brand}".format(**context.partition_key_value)).write_text(str(rows.n.sum()))
        return []
    """
    files = {"t.csv": "shop,brand,n\n1,x,1\n2,,2\n1,x,4\n2,,8\n"}
    step.given(script, files, is_table=True, partition_keys=["shop", "brand"], keeps_rows=False)
    step.run()
    assert (step.files(), step.failures()) == ({"1-x": "5", "2-None": "10"}, [])


def test_an_mltable_of_files_is_partitioned_by_its_format(step):
    table = (
        "paths: [folder: .]\ntransformations:\n- extract_columns_from_partition_format: {partition_format: '{shop}/*'}"
    )
    script = "def run(files, context):\n    return [(context.partition_key_value, len(files))]"
    step.given(script, {"MLTable": table, "x/1": "", "x/2": "", "y/1": ""}, is_table=True, partition_keys=["shop"])
    step.run()
    assert step.rows() == ["({'shop': 'x'}, 2)", "({'shop': 'y'}, 1)"]


def test_a_file_that_does_not_fit_the_format_has_no_key_if_errors_are_ignored(step):
    options = "{partition_format: '{shop}/*', ignore_error: true}"
    table = f"paths: [folder: .]\ntransformations:\n- extract_columns_from_partition_format: {options}"
    script = "def run(files, context):\n    return [context.partition_key_value['shop'] or 'none']"
    step.given(script, {"MLTable": table, "x/1": "", "stray": ""}, is_table=True, partition_keys=["shop"])
    step.run()
    assert sorted(step.rows()) == ["none", "x"]


def test_a_file_input_is_one_batch(step):
    step.given(NAMES)
    step.variables["AZURE_ML_INPUT_DATA"] = str(step.folder / "in/b")
    step.run()
    assert step.rows() == ["b"]


@pytest.mark.parametrize(("limit", "cpus"), [("max 100000", 8), ("150000 100000", 2), ("2000000 100000", 8)])
def test_cpus_heed_the_quota(tmp_path, monkeypatch, limit, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    (tmp_path / "cpu.max").write_text(limit)
    assert usable_cpus(tmp_path) == cpus
