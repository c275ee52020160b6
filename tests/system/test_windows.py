"""Where Windows differs. Each test imposes its rule here, so they hold on any system."""

import io
import ntpath
import os
import socket
import subprocess
from itertools import product
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

from tests.support import wait_for
from zoo.data.rows import way_to
from zoo.execution import local
from zoo.execution.tasks import PickledTask
from zoo.files import atomic_write
from zoo.serving import server


def test_a_path_in_rows_has_forward_slashes_and_crosses_drives():
    folders = ["C:\\", r"C:\data", r"c:\DATA\rows\new", r"C:\other\deep"]
    for folder, start in product(folders, folders):
        target = ntpath.join(folder, "photos", "a.png")
        expected = ntpath.relpath(target, start).replace("\\", "/")
        assert way_to(PureWindowsPath(target), PureWindowsPath(start)) == expected
    for elsewhere in ("D:/photos/a.png", "//server/share/a.png"):
        assert way_to(PureWindowsPath(elsewhere), PureWindowsPath(r"C:\data")) == elsewhere


def test_an_empty_folder_is_filled_though_no_rename_replaces_a_folder(monkeypatch):
    replace = Path.replace

    def as_on_windows(source, target):
        if target.is_dir():
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    def write(name):
        with atomic_write(Path("out")) as temporary:
            temporary.mkdir()
            (temporary / name).touch()

    monkeypatch.setattr(Path, "replace", as_on_windows)
    Path("out").mkdir()
    write("first")
    with pytest.raises(OSError, match="not empty"):
        write("second")
    assert os.listdir("out") == ["first"]  # noqa: PTH208


@pytest.mark.parametrize(("platform", "reuses"), [("win32", False), ("linux", True)])
def test_a_server_never_asks_windows_for_a_used_port(monkeypatch, platform, reuses):
    monkeypatch.setattr(server, "sys", SimpleNamespace(platform=platform))
    with server._bind("127.0.0.1", 0) as listener:
        assert bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)) is reuses


WORKER = """
import os, signal, stat, sys, time
from pathlib import Path
from types import SimpleNamespace as Module
from contextlib import nullcontext
from zoo.execution.worker import main
from zoo.signals import defer_signals

def run_task(task, *_):
    if task == b"look":
        return stat.S_ISFIFO(os.fstat(0).st_mode)
    with defer_signals() as held:
        Path("begun").touch()
        while not held.number:
            time.sleep(0.01)
        Path("saved").touch()

sys.modules["torch"] = Module(device=lambda name: Module(type=name))
sys.modules["zoo.execution.tasks"] = Module(run_task=run_task)
sys.modules["zoo.model.torsos"] = Module(loading_once=nullcontext)
main("cpu")
"""


def test_a_worker_hides_the_pipe_that_it_waits_on_and_saves_with_no_signal_from_outside(monkeypatch):
    monkeypatch.setattr(local, "WORKER", ("-c", WORKER))
    monkeypatch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)
    executor = local.LocalExecutor(["cpu"])
    assert executor.run([PickledTask("run", b"look", b"")]) == [False]
    executor.threads.submit(executor.workers[0].run, PickledTask("run", b"train", b""))
    wait_for(Path("begun").exists)
    executor.close()
    assert Path("saved").exists()


def test_any_letter_can_be_printed_in_a_legacy_encoding(cli, monkeypatch):
    Path("t.csv").write_text(
        "text,label\n" + "".join(f"row {n},{'好坏'[n % 2]}\n" for n in range(80)), "utf-8"
    )
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252", write_through=True))
    cli("data", "check", "t.csv", "--text", "text", "--label", "label")
    assert rb"\u597d" in printed.getvalue()
