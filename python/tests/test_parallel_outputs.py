"""What the processes write to their private outputs ends up in the step's outputs once."""

import gzip
import sqlite3
from contextlib import closing

import pytest

APPENDING = {
    "opened for each batch": """
    def run(batch):
        with (OUT / "all.csv").open("a") as file:
            file.write(("" if file.tell() else "name,n\\n") + Path(batch[0]).name + ",1\\n")
    """,
    "kept open": """
    def init():
        global file
        file = open(OUT / "all.csv", "w")
        file.write("name,n\\n")
    def run(batch):
        file.write(Path(batch[0]).name + ",1\\n")
    """,
    "by another program": """
    def init():
        (OUT / "all.csv").write_text("name,n\\n")
    def run(batch):
        subprocess.run(f"echo {Path(batch[0]).name},1 >> $AZURE_ML_OUTPUT_out/all.csv", shell=True)
    """,
}


@pytest.mark.parametrize("processes", [2, 4])
@pytest.mark.parametrize("way", APPENDING)
def test_appended_parts_are_joined_under_one_header(step, way, processes):
    step.given(APPENDING[way], processes=processes, keeps_rows=False)
    step.run()
    assert step.files() == {"all.csv": "name,n\na,1\nb,1\nc,1\nd,1\n"}


def test_a_file_that_is_read_and_written_back_longer_is_joined(step):
    script = """
    def run(batch):
        path = OUT / "all"
        path.write_text((path.read_text() if path.exists() else "") + Path(batch[0]).name + "\\n")
    """
    step.given(script, processes=2, keeps_rows=False)
    step.run()
    assert step.files() == {"all": "a\nb\nc\nd\n"}


def appends(step, texts, name="all.csv", processes=2):
    """Each mini-batch appends its own text."""
    files = {f"{number:02}": text for number, text in enumerate(texts)}
    step.given(
        f"def run(batch):\n    append({name!r}, Path(batch[0]).read_text())",
        files,
        processes=processes,
        keeps_rows=False,
    )


@pytest.mark.parametrize(
    ("texts", "joined"),
    [
        (["cat,dog\n"] * 4, "cat,dog\n" * 4),
        (["file,label\na,cat\n", "file,label\nb,dog\n", "c,cat\n"], "file,label\na,cat\nb,dog\nc,cat\n"),
        (['name,p\n"a,z",0.5\nb,\n', "name,p\nc,1e-3\n"], 'name,p\n"a,z",0.5\nb,\nc,1e-3\n'),
        (['{"a": 1, "b": 2}\n'] * 2, '{"a": 1, "b": 2}\n' * 2),
        (["\ufeffa,1\n", "\ufeffb,2\n"], "\ufeffa,1\nb,2\n"),
    ],
)
def test_only_a_header_is_left_out(step, texts, joined):
    appends(step, texts)
    step.run()
    assert step.files() == {"all.csv": joined}


@pytest.mark.parametrize(
    "texts",
    [
        ["cat,dog\n", "cat,dog\n", "x,y\n", "z,w\n"],
        ["cat,dog\na,b\n", "cat,dog\nc,d\n", "", ""],
        ["bad,error\na,1\n", "bad,error\nb,2\n", "c,3\nd,4\n", "e,5\nf,6\n"],
        ["cat,NA\na,1\n", "cat,NA\nb,2\n", "", ""],
        ["0,1\n5,6\n", "0,1\n7,8\n", "", ""],
    ],
)
def test_a_first_line_that_may_be_data_is_kept_and_fails_the_step(step, texts):
    appends(step, texts)
    assert "Write a header in init()" in step.run_to_failure()
    assert step.files() == {"all.mini-batch-0.csv": texts[0] + texts[2], "all.mini-batch-1.csv": texts[1] + texts[3]}


@pytest.mark.parametrize("fault", ["raise ValueError", "os._exit(1)"])
def test_an_open_file_loses_the_part_of_a_failed_try_only(step, fault):
    script = f"""
    file = open(OUT / "all", "w")
    def run(batch):
        print(Path(batch[0]).name, file=file)
        if batch[0].endswith("c") and first_time("c"):
            {fault}
    """
    step.given(script, keeps_rows=False)
    step.run()
    assert step.files() == {"all": "a\nb\nc\nd\n"}


def test_what_a_script_remembers_of_a_failed_try_does_no_harm(step):
    script = """
    lines = ["name,n\\n"]
    def run(batch):
        lines.append(Path(batch[0]).name + ",1\\n")
        (OUT / "all.csv").write_text("".join(lines))
        assert not (batch[0].endswith("c") and first_time("c"))
    """
    step.given(script, keeps_rows=False)
    step.run()
    assert step.files() == {"all.csv": "name,n\na,1\nb,1\nc,1\nd,1\n"}


COMPRESSES = """
import gzip
file = gzip.open(OUT / "all.gz", "wt")
def run(batch):
    file.write(Path(batch[0]).name)
    if batch[0].endswith("crash"):
        os._exit(1)
"""


def unpacked(step):
    return {path.name: gzip.decompress(path.read_bytes()).decode() for path in step.out.iterdir()}


def test_a_compressor_that_stays_open_gives_a_valid_file(step):
    step.given(COMPRESSES + "shutdown = file.close", keeps_rows=False)
    step.run()
    assert unpacked(step) == {"all.gz": "abcd"}


def test_binary_files_that_several_processes_keep_open_stay_apart(step):
    step.given(COMPRESSES + "shutdown = file.close", processes=2, keeps_rows=False)
    assert "out/all.gz has different contents" in step.run_to_failure()
    assert unpacked(step) == {"all.mini-batch-0.gz": "ac", "all.mini-batch-1.gz": "bd"}


def test_a_binary_file_that_was_open_in_a_crash_fails_the_step(step):
    step.given(COMPRESSES, ["a", "crash"], keeps_rows=False)
    assert "out/all.gz is unfinished" in step.run_to_failure()


@pytest.mark.parametrize(
    ("header", "code", "files"),
    [
        ("", 0, {"all.gz": "a\nb\nc\n"}),
        ("name\n", 1, {"all.mini-batch-0.gz": "name\na\nc\n", "all.mini-batch-1.gz": "name\nb\n"}),
    ],
)
def test_appended_gzip_is_joined_unless_a_header_would_repeat(step, header, code, files):
    script = f"""
    import gzip
    def run(batch):
        header = "" if (OUT / "all.gz").exists() else {header!r}
        with gzip.open(OUT / "all.gz", "at") as file:
            print(header + Path(batch[0]).name, file=file)
    """
    step.given(script, "abc", processes=2, keeps_rows=False)
    step.finish("work")
    step.collect(code=code)
    assert unpacked(step) == files


def test_files_with_a_footer_stay_apart(step):
    script = """
    file = open(OUT / "all.xml", "w")
    print("<all>", file=file)
    def run(batch):
        print(Path(batch[0]).name, file=file)
    def shutdown():
        print("</all>", file=file)
    """
    step.given(script, "ab", processes=2, keeps_rows=False)
    step.run_to_failure()
    assert step.files() == {"all.mini-batch-0.xml": "<all>\na\n</all>\n", "all.mini-batch-1.xml": "<all>\nb\n</all>\n"}


def test_a_database_that_one_process_keeps_open_is_whole(step):
    script = """
    import sqlite3
    database = sqlite3.connect(str(OUT / "all.db"))
    database.execute("create table names (name)")
    def run(batch):
        with database:
            database.execute("insert into names values (?)", [Path(batch[0]).name])
    """
    step.given(script, keeps_rows=False)
    step.run()
    with closing(sqlite3.connect(step.out / "all.db")) as database:
        assert [name for (name,) in database.execute("select name from names")] == list("abcd")


@pytest.mark.parametrize("processes", [1, 4])
def test_different_contents_are_all_kept_and_fail_the_step(step, processes):
    script = """
    def run(batch):
        (OUT / "same").write_text("constant")
        (OUT / "scores.csv").write_text(Path(batch[0]).name)
        (OUT / "z").write_text("after the collision")
        return [Path(batch[0]).name]
    """
    step.given(script, processes=processes)
    assert step.run_to_failure() == (
        "out/scores.csv has different contents from mini-batch-0, mini-batch-1, mini-batch-2 and 1 more, kept under"
        " those names. Give each mini-batch a file name of its own, or return rows and set append_row_to."
    )
    copies = {f"scores.mini-batch-{number}.csv": name for number, name in enumerate("abcd")}
    assert step.files() == {"same": "constant", "z": "after the collision", **copies}
    assert step.rows() == list("abcd")


def test_a_file_that_is_appended_to_and_overwritten_loses_nothing(step):
    script = """
    def run(batch):
        name = Path(batch[0]).name
        with open(OUT / "all", "w" if name == "c" else "a") as file:
            print(name, file=file)
    """
    step.given(script, keeps_rows=False)
    step.run_to_failure()
    assert step.files() == {"all.mini-batch-0": "a\nb\n", "all.mini-batch-2": "c\nd\n"}


def test_a_longer_number_is_not_taken_for_an_append(step):
    script = "def run(batch):\n    subprocess.run(['cp', batch[0], str(OUT / 'n')])"
    step.given(script, {"a": "1", "b": "12"}, keeps_rows=False)
    step.run_to_failure()
    assert step.files() == {"n.mini-batch-0": "1", "n.mini-batch-1": "12"}


def test_copies_get_names_that_are_free_and_fit(step):
    script = """
    def run(batch):
        (OUT / "x.mini-batch-0").write_text("mine")
        for name in ("x", "\\n" * 251 + ".csv"):
            (OUT / name).write_text(Path(batch[0]).name)
    """
    step.given(script, "ab", keeps_rows=False)
    assert step.run_to_failure().endswith("append_row_to. Other problems: 1.")
    long = {"\n" * 238 + f".mini-batch-{number}.csv": name for number, name in enumerate("ab")}
    assert step.files() == {"x.mini-batch-0": "mine", "x.mini-batch-0-2": "a", "x.mini-batch-1": "b", **long}


def test_a_file_and_a_folder_at_one_path_are_both_kept(step):
    script = """
    def run(batch):
        if batch[0].endswith("a"):
            (OUT / "x").mkdir()
            (OUT / "x/y").write_text("a")
        else:
            (OUT / "x").write_text("b")
    """
    step.given(script, "ab", processes=2, keeps_rows=False)
    assert "out/x is a folder, and also a file from mini-batch-1" in step.run_to_failure()
    assert step.files() == {"x/y": "a", "x.mini-batch-1": "b"}


def test_a_script_that_writes_where_the_rows_go_loses_neither(step):
    step.given("def run(batch):\n    append('rows.csv', 'own\\n')\n    return ['row']", "ab")
    step.finish("work")
    assert "another name" in step.collect(str(step.out / "rows.csv"), code=1).splitlines()[-1]
    assert step.files() == {"rows.append_row_to.csv": "row\nrow\n", "rows.mini-batch-0.csv": "own\nown\n"}


def test_a_file_from_init_may_be_replaced_by_one_mini_batch(step):
    script = """
    (OUT / "status").write_text("nothing found")
    (OUT / "about").write_text("model")
    def run(batch):
        if batch[0].endswith("c"):
            (OUT / "status").write_text("found")
    """
    step.given(script, processes=2, keeps_rows=False)
    step.run()
    assert step.files() == {"status": "found", "about": "model"}


@pytest.mark.parametrize("function", ["init", "shutdown"])
def test_init_and_shutdown_collide_too(step, function):
    script = f"def run(batch):\n    pass\ndef {function}():\n    (OUT / 'pid.txt').write_text(str(os.getpid()))"
    step.given(script, processes=2, keeps_rows=False)
    step.run_to_failure()
    assert sorted(step.files()) == [f"pid.{function}-0.txt", f"pid.{function}-1.txt"]
    assert len(set(step.files().values())) == 2


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("os._exit(1) if first_time('c') else None", "is written when a process shuts down"),
        ("append('junk', 'x'); assert not first_time('c')", "is written when a process shuts down"),
        ("os._exit(1)", "has a shutdown()"),
    ],
)
def test_results_that_wait_for_shutdown_are_not_lost_in_silence(step, fault, reason):
    script = f"""
    names = []
    def run(batch):
        names.append(Path(batch[0]).name)
        if batch[0].endswith("c"):
            {fault}
    def shutdown():
        append("all", "".join(names))
    """
    step.given(script, "abc", keeps_rows=False)
    line = step.run_to_failure()
    assert reason in line and "mini-batch 0 ended early" in line


def test_a_shutdown_that_writes_nothing_allows_retries(step):
    script = """
    def run(batch):
        append("all", Path(batch[0]).name)
        assert not (batch[0].endswith("b") and first_time("b"))
        if batch[0].endswith("d") and first_time("d"):
            os._exit(1)
    def shutdown():
        print("shut down")
    """
    step.given(script, keeps_rows=False)
    assert step.run().count("shut down") == 2
    assert step.files() == {"all": "abcd"}


def test_writing_past_the_private_copy_fails_the_worker(step):
    step.given("def run(batch):\n    Path(sys.argv[1][2:], 'x').touch()", keeps_rows=False)
    assert "not in the result" in step.finish("work", f"-o{step.out}", code=1).splitlines()[-1]


@pytest.mark.parametrize("has_inotify", [True, False])
def test_files_in_old_renamed_and_remade_folders_are_found(step, has_inotify):
    script = """
    import shutil
    def run(batch):
        name = Path(batch[0]).name
        if name == "a":
            (OUT / "x/y").mkdir(parents=True)
        elif name == "b":
            shutil.rmtree(OUT / "x")
            (OUT / "new/y").mkdir(parents=True)
            (OUT / "new").rename(OUT / "x")
        (OUT / "x/y" / name).write_text(name)
    """
    step.given(script, keeps_rows=False)
    if not has_inotify:
        (step.folder / "ctypes.py").write_text("raise ImportError")
        step.variables["PYTHONPATH"] = str(step.folder)
    step.run()
    assert step.files() == {f"x/y/{name}": name for name in "bcd"}


def test_init_and_shutdown_write_too(step):
    script = """
    def init():
        (OUT / "empty").mkdir()
        (OUT / "about").write_text("model")
    def run(batch):
        return [] if first_time("short") else batch
    def shutdown():
        global unclosed
        unclosed = open(OUT / "end", "w")
        unclosed.write("bye")
    """
    step.given(script, "ab")
    step.run()
    assert step.files() == {"about": "model", "end": "bye"}
    assert (step.out / "empty").is_dir()


def test_file_outputs_are_written_or_empty(step):
    script = (
        "def run(batch):\n    open(os.environ['AZURE_ML_OUTPUT_ONE'], 'a').write(Path(batch[0]).name)\n    return [1]"
    )
    step.given(script, "ab", outputs=["one", "two", "rows"], file_outputs=["one", "two", "rows"])
    step.variables = {f"AZURE_ML_OUTPUT_{name.upper()}": str(step.out / name) for name in step.step["outputs"]}
    step.finish("work")
    for _ in range(2):
        step.collect(str(step.out / "rows"))
        assert step.files() == {"one": "ab", "two": "", "rows": "1\n1\n"}


def test_rows_get_a_name_within_a_folder_even_without_results(step):
    step.collect(str(step.out))
    assert step.files() == {"parallel_run_step.txt": ""}


def test_a_file_output_has_its_copies_and_other_files_beside_it(step):
    script = """
    def run(batch):
        OUT.write_text(Path(batch[0]).name)
        OUT.with_suffix(".index").write_text("index")
    """
    step.given(script, "ab", file_outputs=["out"], keeps_rows=False)
    step.variables["AZURE_ML_OUTPUT_out"] = str(step.out / "one.csv")
    step.run_to_failure()
    assert step.files() == {"one.mini-batch-0.csv": "a", "one.mini-batch-1.csv": "b", "one.index": "index"}
