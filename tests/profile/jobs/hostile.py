"""An ordinary job that is hard on its folder: it cleans it, maps a checkpoint, logs to files and restarts itself.

It checks that it sees its own changes. With a config it then trains, and without one it restarts for ever.
"""

import ctypes
import logging
import mmap
import os
import runpy
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path


def change_files():
    logging.basicConfig(filename="train.log", level="INFO")
    logging.info("started")
    assert Path("train.log").read_text() == "theirs train.logINFO:root:started\n"
    with open("out/README.md", "w") as card:
        card.write("ours")
    Path("notes.txt").write_text("ours")
    with open("out/model.bin", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:4] = b"ours"
    os.write(os.open("out/latest", os.O_WRONLY), b"ours")
    os.truncate("link/linked.bin", 2)
    os.chmod("config.yaml", 0o600)
    os.utime("config.yaml", (0, 0))
    os.replace("notes.txt", "out/step9/states.pt")
    shutil.copy2("out/README.md", "copy.md")
    shutil.move("runs", "runs.old")
    os.symlink("copy.md", "best")
    with sqlite3.connect("study.db") as study:
        study.execute("create table trials (loss)")
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as unfinished:
        unfinished.write(b"ours")
    os.replace(unfinished.name, "config.yaml")
    seen = ("best", "out/model.bin", "out/latest", "elsewhere/linked.bin", "out/step9/states.pt", "config.yaml")
    texts = ["ours", "oursrs out/model.bin", "oursrs out/latest", "th", "ours", "ours"]
    assert [Path(name).read_text() for name in seen] == texts
    assert Path("runs.old/a/events").read_text() == "theirs runs/a/events" and not os.path.exists("runs")

    shutil.copytree("out", "backup")
    assert Path("backup/config.json").read_text() == "theirs out/config.json" and not os.path.islink(
        "backup/config.json"
    )
    assert Path(shutil.move("out/config.json", tempfile.mkdtemp())).read_text() == "theirs out/config.json"
    with tarfile.open("backup.tar", "w") as archive:
        archive.add("backup/config.json")
    with tarfile.open("backup.tar") as archive:
        assert archive.extractfile("backup/config.json").read() == b"theirs out/config.json"
    Path("backup/generated.py").write_text("VALUE = 7")
    sys.path.append("backup")
    assert __import__("generated").VALUE == 7
    subprocess.run([sys.executable, "-c", "open('generated.py')"], cwd="backup", check=True)

    shutil.rmtree("out")
    os.makedirs("out/checkpoint-1")
    Path("out/checkpoint-1/state").write_text("ours")
    for file in Path("runs.old").glob("*/*"):
        file.unlink()
        file.parent.rmdir()
    assert (os.listdir("out"), os.listdir("runs.old")) == (["checkpoint-1"], [])


def write_past_python():
    """Either guard may refuse these."""
    libc = ctypes.CDLL(None)
    libc.write(libc.open(b"native.h5", os.O_WRONLY | os.O_TRUNC), b"ours", 4)
    libc.unlink(b"native.h5")
    libc.creat(b"new.h5", 0o644)
    with suppress(OSError):
        sys.modules["posix"].truncate("elsewhere/linked.bin", 0)
    with suppress(OSError), sys.modules["_io"].open("train.log", "w"):
        pass


def write_with_libraries():
    import numpy as np
    import safetensors.torch
    import torch

    np.save("array.npy", np.ones(3))
    np.memmap("array.npy", mode="r+")[-1] = 0
    torch.save(torch.ones(2), "last.pt")
    safetensors.torch.save_file({"a": torch.ones(2)}, "model.safetensors")
    assert torch.load("last.pt", mmap=True).equal(safetensors.torch.load_file("model.safetensors")["a"])


if not os.environ.get("IS_RESTARTED"):
    change_files()
    write_past_python()
    print("changed the files", flush=True)
    while True:
        subprocess.run([sys.executable, *sys.argv], env={**os.environ, "IS_RESTARTED": "1"})
Path("out/latest").write_text("restarted")
Path(f"checkpoint-{os.getpid()}.pt").write_text("ours")
if sys.argv[1:]:
    write_with_libraries()
    runpy.run_path(str(Path(__file__).with_name("plain.py")))
