"""A step's output is the tree that the script made: its links, names, permissions and deletions."""

import os
import stat
import tempfile
from pathlib import Path

import pytest


def test_names_modes_and_empty_folders_survive(step):
    script = r"""
    import socket
    def run(batch):
        if batch[0].endswith("a"):
            for name in (b"\xff", b"\xfe", b"two\nlines", b"back\\slash"):
                (OUT / os.fsdecode(name)).write_text(name.hex())
            (OUT / "empty/too").mkdir(parents=True)
            (OUT / "locked").mkdir()
            (OUT / "locked/key").write_text("key")
            os.mkfifo(OUT / "pipe")
            os.chdir(OUT)
            socket.socket(socket.AF_UNIX).bind("socket")
        else:
            (OUT / "locked/key").chmod(0o400)
            (OUT / "locked").chmod(0o510)
    """
    step.given(script, "ab", keeps_rows=False)
    step.finish("work")
    names = {os.fsdecode(name): name.hex() for name in (b"\xff", b"\xfe", b"two\nlines", b"back\\slash")}
    # A second attempt finds what the first left.
    for _ in range(2):
        step.collect()
        assert step.files() == {**names, "locked/key": "key"}
        assert set(os.listdir(step.out)) == {*names, "empty", "locked"}
        assert os.listdir(step.out / "empty/too") == []
        assert [stat.S_IMODE((step.out / name).stat().st_mode) for name in ("locked", "locked/key")] == [0o510, 0o400]


LINKS = """
def run(batch):
    (OUT / "v1").mkdir()
    (OUT / "v1/model").write_text("weights")
    (OUT / "latest").symlink_to("v1")
    (OUT / "through").symlink_to("latest/model")
    (OUT / "v1/absolute").symlink_to(OUT / "through")
    (OUT / "v1/up").symlink_to("..")
    (OUT / "around").symlink_to(f"../{OUT.name}/v1")
    (OUT / "dangling").symlink_to(OUT / "later")
    (OUT / "file").symlink_to(batch[0])
    (OUT / "folder").symlink_to(Path(batch[0]).parent)
    (OUT / "chained").symlink_to("file")
"""
INNER_LINKS = {
    "latest": "v1",
    "through": "latest/model",
    "v1/absolute": "../through",
    "v1/up": "..",
    "around": "v1",
    "dangling": "later",
    "chained": "file",
}


def test_links_within_stay_and_others_keep_their_content(step):
    step.given(LINKS, "a", keeps_rows=False)
    step.run()
    assert step.links() == INNER_LINKS
    assert step.files() == {"v1/model": "weights", "file": "a", "folder/a": "a"}


def test_the_output_may_be_on_another_file_system(step):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert os.stat(folder).st_dev != step.folder.stat().st_dev
        step.out = Path(folder, "not/made/yet")
        step.given(LINKS, "a", keeps_rows=False)
        step.run()
        assert step.links() == INNER_LINKS
        assert step.files() == {"v1/model": "weights", "file": "a", "folder/a": "a"}


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("os.path.abspath('absent')", "leads out of the output to nothing"),
        ("'link'", "makes a loop"),
        ("OUT.parent", "makes a loop"),
        ("os.path.abspath('cycle')", "makes a loop"),
    ],
)
def test_a_link_that_cannot_be_kept_fails_its_mini_batch(step, target, cause):
    script = f"""
    def run(batch):
        append("all", Path(batch[0]).name)
        if batch[0].endswith("b"):
            (OUT / "link").symlink_to({target})
    """
    step.given(script, "abc", keeps_rows=False)
    (step.code / "cycle").mkdir()
    (step.code / "cycle/again").symlink_to(".")
    step.run()
    assert [number for number, _, error in step.failures() if "the link link" in error and cause in error] == [1, 1]
    assert step.files() == {"all": "ac"}


def test_a_failed_try_that_links_its_input_leaves_the_input_alone(step):
    script = """
    def run(batch):
        (OUT / "data").symlink_to(Path(batch[0]).parent)
        assert not first_time("try")
    """
    step.given(script, "a", keeps_rows=False)
    step.run()
    assert step.files() == {"data/a": "a"}
    assert os.listdir(step.folder / "in") == ["a"]


def test_links_that_differ_are_all_kept(step):
    step.given(
        "def run(batch):\n    (OUT / 'best').symlink_to(Path(batch[0]).name)", "ab", processes=2, keeps_rows=False
    )
    step.run_to_failure()
    assert step.links() == {"best.mini-batch-0": "a", "best.mini-batch-1": "b"}


def test_what_is_deleted_or_renamed_stays_so(step):
    script = """
    (OUT / "lock").write_text("held")
    def run(batch):
        name = Path(batch[0]).name
        (OUT / "scratch").write_text(name)
        if name == "a":
            (OUT / "draft").mkdir()
            (OUT / "draft/a").write_text("a")
            (OUT / "kind").write_text("a file")
        elif name == "c":
            (OUT / "lock").unlink()
            (OUT / "kind").unlink()
            (OUT / "kind").mkdir()
            (OUT / "draft").rename(OUT / "final")
            (OUT / "draft").symlink_to("final")
        elif name == "e":
            (OUT / "final/e").write_text("e")
    def shutdown():
        (OUT / "scratch").unlink()
    """
    step.given(script, "abcde", processes=2, keeps_rows=False)
    step.run()
    assert step.files() == {"final/a": "a", "final/e": "e"}
    assert step.links() == {"draft": "final"}
    assert (step.out / "kind").is_dir()


def test_what_a_failed_try_deletes_is_kept(step):
    script = """
    def run(batch):
        if batch[0].endswith("b") and first_time("b"):
            (OUT / "a").unlink()
            raise ValueError
        (OUT / Path(batch[0]).name).write_text("done")
    """
    step.given(script, "ab", keeps_rows=False)
    step.run()
    assert step.files() == {"a": "done", "b": "done"}


@pytest.mark.parametrize(("more", "writer"), [("", "mini-batch-1"), ("x\n", "shutdown-0")])
def test_a_change_in_the_middle_with_the_same_time_is_noticed(step, more, writer):
    script = f"""
    def run(batch):
        if batch[0].endswith("a"):
            (OUT / "big").write_text("x\\n" * 200_000)
        else:
            with open(OUT / "big", "r+") as file:
                file.seek(200_000)
                file.write("y")
                file.seek(0, os.SEEK_END)
                file.write({more!r})
        os.utime(OUT / "big", (0, 0))
    """
    step.given(script, "ab", keeps_rows=False)
    step.run_to_failure()
    half = "x\n" * 100_000
    assert step.files() == {"big.mini-batch-0": half * 2 + more, f"big.{writer}": half + "y" + half[1:] + more}


def test_a_folders_new_mode_outlives_its_process(step):
    script = """
    def run(batch):
        if batch[0].endswith("a"):
            (OUT / "private").mkdir()
        elif batch[0].endswith("b"):
            (OUT / "private").chmod(0o700)
        elif first_time("c"):
            os._exit(1)
    """
    step.given(script, "abc", keeps_rows=False)
    step.run()
    assert stat.S_IMODE((step.out / "private").stat().st_mode) == 0o700


def test_touching_a_file_changes_nothing(step):
    script = """
    def run(batch):
        if batch[0].endswith("c"):
            os.utime(OUT / "all")
        else:
            append("all", Path(batch[0]).name)
    """
    step.given(script, processes=2, keeps_rows=False)
    step.run()
    assert step.files() == {"all": "abd"}


def test_a_path_that_cannot_be_written_does_not_stop_the_others(step):
    step.given("def run(batch):\n    (OUT / Path(batch[0]).name).write_text('done')", "ab", keeps_rows=False)
    step.finish("work")
    (step.out / "a").mkdir()
    assert step.collect(code=1).splitlines()[-1].startswith("out/a cannot be written: Is a directory.")
    assert step.files() == {"b": "done"}


def test_two_names_that_the_file_system_takes_for_one_fail_the_step(step):
    step.given("def run(batch):\n    (OUT / Path(batch[0]).name).write_text(batch[0])", "Aa", keeps_rows=False)
    step.finish("work")
    # As on a share that ignores case.
    (step.out / "A").touch()
    os.link(step.out / "A", step.out / "a")
    assert "takes it for another" in step.collect(code=1).splitlines()[-1]
