"""What the processes write to their private outputs ends up in the step's outputs once."""

import gzip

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
    assert "Warning" not in step.run()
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


def test_equal_lines_of_data_are_not_taken_for_a_header(step):
    step.given("def run(batch):\n    open(OUT / 'all.csv', 'a').write('cat,dog\\n')", processes=2, keeps_rows=False)
    step.run()
    assert step.files() == {"all.csv": "cat,dog\n" * 4}


def test_an_open_file_loses_the_part_of_a_failed_try_only(step):
    script = """
    file = open(OUT / "all", "w")
    def run(batch):
        file.write(Path(batch[0]).name)
        assert not (batch[0].endswith("b") and first_time("b"))
        if batch[0].endswith("d") and first_time("d"):
            os._exit(1)
    """
    step.given(script, keeps_rows=False)
    step.run()
    assert step.files() == {"all": "abcd"}


def test_a_compressor_that_stays_open_gives_a_valid_file(step):
    script = """
    import gzip
    file = gzip.open(OUT / "all.gz", "wt")
    def run(batch):
        file.write(Path(batch[0]).name)
    def shutdown():
        file.close()
    """
    step.given(script, processes=2, keeps_rows=False)
    step.run()
    assert sorted(gzip.decompress((step.out / "all.gz").read_bytes()).decode()) == list("abcd")


@pytest.mark.parametrize("processes", [1, 4])
def test_the_last_whole_file_wins_with_a_warning(step, processes):
    script = """
    def run(batch):
        (OUT / "same").write_text("constant")
        (OUT / "clash").write_text(Path(batch[0]).name)
    """
    step.given(script, processes=processes, keeps_rows=False)
    (warning,) = [line for line in step.run().splitlines() if "Warning" in line]
    assert str(step.out / "clash") in warning
    assert step.files() == {"same": "constant", "clash": "d"}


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
    assert step.files() == {f"x/y/{name}": name for name in "abcd"}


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
