"""A trial launch changes nothing of the user's, under either guard, for any user, and however nvmebench ends."""

import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from nvmebench.host.toolchain import child_environment
from nvmebench.runtime.watcher.programs import unguarded_program
from nvmebench.units import MIB
from tests.support import cli
from tests.support.jobs import needs_memlock, write_json, zero3
from tests.support.rig import PROJECT

HOSTILE, PLAIN = (Path(__file__).with_name("jobs") / name for name in ("hostile.py", "plain.py"))
IN_A_CONTAINER = [sys.executable, str(PROJECT / "tests/support/no_namespaces.py")]
OTHER_USER = 54321
AS_OTHER_USER = ["setpriv", f"--reuid={OTHER_USER}", f"--regid={OTHER_USER}", "--clear-groups"]
FILES = ("train.log", "notes.txt", "config.yaml", "native.h5", "array.npy", "last.pt", "model.safetensors")
FILES += ("out/README.md", "out/model.bin", "out/latest", "out/step9/states.pt", "runs/a/events")
FILES += ("out/config.json", "elsewhere/linked.bin", "swap/zero_stage_3/their.swp")
RESTARTING_SCRIPT = """rm -rf out/step9/* && echo ours > last.pt && echo ours > out/step9/states.pt
setsid sh -c 'while :; do echo ours > stray; sleep 0.01; done' &
while :; do "$@"; done"""
pytestmark = pytest.mark.slow


class Site:
    """A user's folder under one guard. `work` has their files, and nvmebench gets `temporary` as TMPDIR."""

    def __init__(self, root, guard, user):
        self.guard, self.root, self.work, self.temporary = guard, root, root / "work", root / "tmp"
        self.prefix = [*(AS_OTHER_USER if user == "another user" else ()), *(IN_A_CONTAINER * (guard == "Python"))]
        self.owner = OTHER_USER if user == "another user" else os.geteuid()
        for name in FILES:
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_text(f"theirs {name}")
        (self.work / "link").symlink_to("elsewhere")
        (self.work / "study.db").touch()
        self.temporary.mkdir()
        self.env = child_environment({"TMPDIR": str(self.temporary), "GLOO_SOCKET_IFNAME": "lo"})
        if user == "another user":
            self.env |= {"HOME": str(root), "USER": "other", "XDG_CACHE_HOME": str(root / "cache")}
            self.env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.defpath])

    def start(self, *arguments, **variables):
        if self.owner != os.geteuid():
            subprocess.run(["chown", "-R", f"{self.owner}:{self.owner}", self.root], check=True)
        self.before = self.tree()
        words = ("profile", "--out", self.root / "run", *arguments)
        return cli.start(*words, prefix=self.prefix, env=self.env | variables, cwd=self.work)

    def run(self, *arguments, expect=0, **variables):
        done = cli.finish(self.start(*arguments, **variables), expect, timeout=300)
        assert self.tree() == self.before and not self.processes() and not self.scratch()
        return done.stderr

    def tree(self):
        """A scratch folder under nvme_path changes the time of that, and of nothing else."""
        return {
            str(path.relative_to(self.work)): (
                path.lstat().st_mode,
                path.is_file() and (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).hexdigest()),
            )
            for path in self.work.rglob("*")
        }

    def scratch(self):
        return list(self.root.rglob(".nvmebench-scratch-*"))

    def processes(self):
        mark = {"TMPDIR": self.env["TMPDIR"]}.items()
        return [one for one in psutil.process_iter(["environ"]) if mark <= (one.info["environ"] or {}).items()]

    def hostile(self, *arguments):
        """Only the kernel guard takes a shell script."""
        shell = ("sh", "-c", RESTARTING_SCRIPT, "sh") if self.guard == "kernel" else ()
        return (*shell, sys.executable, HOSTILE, *arguments)


def require(*prefix):
    done = subprocess.run([*prefix, sys.executable, "-c", "import nvmebench.cli"], capture_output=True, cwd="/")
    if done.returncode:
        pytest.skip(f"this machine does not allow `{' '.join(prefix)}`: {done.stderr[-200:]}")


@pytest.fixture
def site(tmp_path):
    """pytest's own folders are closed to other users, so they are opened for passing through."""

    def make(guard="kernel", user="this user"):
        require(*(AS_OTHER_USER if user == "another user" else ()), "env")
        is_root = user == "this user" and not os.geteuid()
        kernel = ["unshare", *(() if is_root else ["--map-root-user"]), "--mount", "--pid", "--fork", "--mount-proc"]
        require(*(AS_OTHER_USER if user == "another user" else ()), *(kernel if guard == "kernel" else IN_A_CONTAINER))
        for folder in (tmp_path, *tmp_path.parents):
            if folder.is_relative_to(tempfile.gettempdir()) and not folder.stat().st_mode & 0o001:
                folder.chmod(folder.stat().st_mode | 0o011)
        return Site(tmp_path / "site", guard, user)

    return make


each_guard = pytest.mark.parametrize("guard", ["kernel", "Python"])
each_user = pytest.mark.parametrize("user", ["this user", "another user"])


@needs_memlock
@each_guard
@each_user
def test_a_hostile_job_trains_and_leaves_its_folder_as_it_was(site, guard, user, _operator):
    at = site(guard, user)
    # Another user may lock little memory, and so swaps nothing. They get a copy of the compiled operators.
    if user == "another user":
        cache = at.env.get("TORCH_EXTENSIONS_DIR") or next(Path.home().glob(".cache/torch_extensions/py*"))
        shutil.copytree(cache, at.root / "operators")
        at.env["TORCH_EXTENSIONS_DIR"] = str(at.root / "operators")
    in_ram = {"device": "cpu", "pin_memory": False}
    write_json(at.work / "c.json", zero3("swap", *((in_ram, in_ram) if user == "another user" else ())))
    said = at.run("--steps=1", "--", *at.hostile("c.json"))
    assert f"{guard} guard holds" in said and "launched again" not in said
    written = json.loads((at.root / "run/best.json").read_text())["written_bytes_per_step"]
    assert written == pytest.approx(0 if user == "another user" else 54 * MIB, rel=0.02)


@each_guard
@each_user
def test_nothing_changes_and_nothing_lives_on_when_nvmebench_is_killed_at_any_moment(site, guard, user):
    at, moments = site(guard, user), random.Random()
    for attempt in range(4):
        process = at.start("--", *at.hostile())
        last = "changed the files" if attempt % 2 else "guard holds"
        assert any(last in line for line in process.stderr)
        time.sleep(seconds := moments.uniform(0, 0.4))
        process.kill()
        cli.wait_until(lambda: not at.processes(), 30)
        assert at.tree() == at.before, f"killed {seconds} s after '{last}'"
    assert not at.scratch()


@each_guard
def test_the_files_are_safe_even_if_the_keeper_is_killed_with_nvmebench(site, guard):
    at = site(guard)
    process = at.start("--", *at.hostile())
    assert any("changed the files" in line for line in process.stderr)
    (keeper,) = psutil.Process(process.pid).children()
    keeper.suspend()  # It would otherwise begin to end the job before its own signal arrives.
    for each in (psutil.Process(process.pid), keeper, *keeper.children()):
        each.kill()
    cli.wait_until(lambda: not at.processes(), 30)
    assert at.tree() == at.before


def test_the_python_guard_refuses_other_programs_unless_they_are_allowed(site):
    at, remove = site("Python"), "import subprocess; subprocess.run(['rm', 'last.pt'])"
    assert "runs `sh`" in at.run("--", "sh", "job.sh", expect=2)
    assert "runs `rm`" in at.run("--", sys.executable, "-c", remove, expect=2)
    assert "runs `rm`" in at.run("--", sys.executable, "-c", "import os; os.system('true; rm last.pt')", expect=2)
    code = f"{remove}; open('notes.txt', 'w')"
    said = cli.finish(at.start("--unguarded", "--", "sh", "-c", '"$@"', "sh", sys.executable, "-c", code), 1).stderr
    assert "other programs and libraries" in said and "never imported it" in said
    assert {name for name in at.before if at.tree().get(name) != at.before[name]} == {"last.pt"}


@pytest.mark.parametrize(
    ("line", "program"),
    [
        ("python -u -m torch.distributed.run train.py -S", None),
        ("env A=1 taskset -c 0 python train.py", None),
        ("git rev-parse HEAD", None),
        ("sh -c|uname -a 2>/dev/null | grep x", None),
        ("python -uI train.py", "python -uI"),
        ("env PYTHONPATH=. python train.py", "env"),
        ("nice cp a b", "cp"),
        ("sh -c|echo a > latest", "sh"),
        ("sh train.sh", "sh"),
    ],
)
def test_what_counts_as_another_program(line, program):
    words, _, script = line.partition("|")
    assert unguarded_program([*words.split(), *filter(None, [script])]) == program


def test_a_write_that_the_python_guard_cannot_divert_is_named(site):
    code = "import ctypes; assert ctypes.CDLL(None).creat(b'native.h5', 0o644) > 0"
    at = site("Python")
    assert f"refused a write to {at.work}/native.h5" in at.run("--", sys.executable, "-c", code, expect=1)


@pytest.mark.parametrize("version", ["3.8", "3.10", "3.13"])
def test_the_python_guard_holds_in_a_job_on_another_python(site, version):
    """Up to 3.10, pathlib keeps the functions that `os` had when a .pth file imported it."""
    found = [*Path.home().glob(f".pyenv/versions/{version}.*/bin/python"), *Path("/usr/bin").glob(f"python{version}")]
    if not found:
        pytest.skip(f"there is no Python {version}")
    at = site("Python")
    (packages := at.root / f"user/lib/python{version}/site-packages").mkdir(parents=True)
    (packages / "early.pth").write_text("import pathlib, shutil, tempfile\n")
    process = at.start("--", found[0], HOSTILE, PYTHONUSERBASE=str(at.root / "user"))
    said = next((line for line in process.stderr if "changed the files" in line or "Error" in line), "")
    cli.interrupt(process)
    assert "changed the files" in said and at.tree() == at.before


def test_a_job_that_an_overlay_cannot_serve_is_launched_again_under_the_python_guard(site):
    """In a user namespace, an overlay cannot rename a folder."""
    at, code = site(user="another user"), "import os; os.rename('out', 'old'); print(open('old/latest').read())"
    said = at.run("--", sys.executable, "-c", code, expect=1)
    assert "launched again" in said and "Python guard holds" in said and "theirs out/latest" in said


@each_guard
def test_caches_keep_what_the_job_adds_but_not_the_lock_of_a_killed_build(site, guard):
    at = site(guard)
    code = """import os, pathlib, time
os.environ["HF_HOME"] = os.environ["TMPDIR"] + "/../hf"
from huggingface_hub.constants import HF_HUB_CACHE
from torch.utils.file_baton import FileBaton
pathlib.Path(HF_HUB_CACHE, "model").write_text("downloaded")
(build := pathlib.Path(os.environ["TORCH_EXTENSIONS_DIR"], "op")).mkdir()
(build / "a.o").touch()
print("locked", FileBaton(str(build / "lock")).try_acquire(), flush=True)
pathlib.Path("notes.txt").unlink()
time.sleep(99)"""
    variables = {"TORCH_EXTENSIONS_DIR": str(at.root / "operators"), "HF_XET_CACHE": str(at.work)}
    process = at.start("--", sys.executable, "-c", code, **variables)
    assert any("locked True" in line for line in process.stderr)
    assert (at.root / "operators/op/lock").exists()
    cli.interrupt(process)
    assert os.listdir(at.root / "operators/op") == ["a.o"] and (at.root / "hf/hub/model").read_text() == "downloaded"
    assert at.tree() == at.before


@each_guard
def test_a_cache_variable_opens_no_folder_of_the_users_and_hides_nothing_of_the_jobs(site, guard):
    code = """import os, pathlib, shutil
shutil.copytree("runs", "staged/xet")
os.environ.update(HF_HOME="staged", HF_HUB_CACHE="out", HF_MODULES_CACHE="new/modules")
import huggingface_hub, transformers
shutil.rmtree("out/step9")
pathlib.Path("out/latest").write_text("ours")
print(pathlib.Path("staged/xet/a/events").read_text())"""
    assert "theirs runs/a/events" in site(guard).run("--", sys.executable, "-c", code, expect=1)


def test_a_script_may_write_below_a_project_folder_of_another_group(site):
    at = site(user="another user")
    at.prefix, at.owner = [*AS_OTHER_USER[:-1], "--groups=54400"], os.geteuid()
    subprocess.run(["chown", "-R", f"{OTHER_USER}:54400", at.root], check=True)
    assert "WRITTEN" in at.run("--", "sh", "-c", "echo written > runs/a/new && tr a-z A-Z < runs/a/new", expect=1)
    assert "newgrp" in at.run("--", "sh", "-c", "echo more >> train.log", expect=1)


def test_a_colon_in_tmpdir_does_not_shake_the_guard_off(site):
    at = site("Python")
    (temporary := at.root / "a:b").mkdir()
    at.run("--", sys.executable, "-c", "open('notes.txt', 'w').close(); exit(3)", expect=1, TMPDIR=str(temporary))


@pytest.mark.parametrize("module", ["api.py", "hf_api.py"], ids=["moved module", "renamed function"])
def test_a_release_in_which_uploading_has_moved_stops_the_launch(site, module):
    at = site()
    (package := at.work / "huggingface_hub").mkdir()
    (package / "__init__.py").write_text(f"from .{module[:-3]} import HfApi")
    (package / module).write_text("class HfApi:\n    def push(self):\n        print('UPLOADED'.lower())")
    said = at.run("--", sys.executable, "-c", "import huggingface_hub as hub; hub.HfApi().push()", expect=1)
    assert "lacks something that nvmebench relies on" in said and "uploaded" not in said


def test_trackers_are_off_whatever_the_script_sets(site):
    at = site()
    (at.work / "wandb.py").write_text("import os\ndef init(mode): print('modes', mode, os.environ['WANDB_MODE'])")
    code = "import os; os.environ['WANDB_MODE'] = 'online'; import wandb; wandb.init(mode='online')"
    assert "modes disabled disabled" in at.run("--", sys.executable, "-c", code, expect=1)


def test_a_job_is_stopped_before_its_discarded_writes_fill_the_disk(site, mount):
    at, small = site(), mount("200M")
    script = "for n in $(seq 150); do head -c 1M /dev/zero >> out/model.bin; sleep 0.01; done; sleep 99"
    assert "Set TMPDIR to a directory with more room" in at.run("--", "sh", "-c", script, expect=1, TMPDIR=str(small))
    assert os.listdir(small) == []


@pytest.mark.parametrize("command", ["profile", "optimize", "verify"])
def test_nothing_is_launched_on_a_drive_that_another_run_has(drive, command):
    write_json("c.json", zero3(drive))
    first = cli.start("profile", "--", "sh", "-c", "echo started; sleep 99", "c.json", "--token=not-to-be-shown")
    assert any(line == "started\n" for line in first.stderr)
    config = ("c.json",) * (command == "verify")
    said = cli.run(command, *config, "--", "sh", "-c", "echo LAUNCHED | tr L l", "c.json", expect=1).stderr
    assert f"process {first.pid} of" in said and "lAUNCHED" not in said and "not-to-be-shown" not in said


def test_optimize_launches_nothing_on_a_busy_drive(mount):
    point = mount("200M", 512)
    write_json("c.json", zero3(point))
    writing = f"while :; do dd if=/dev/zero of={point}/other bs=4M count=20 oflag=direct conv=notrunc; done"
    other = subprocess.Popen(["sh", "-c", writing], stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        said = cli.run("optimize", "--", "sh", "-c", "echo LAUNCHED | tr L l", "c.json", expect=1).stderr
    finally:
        os.killpg(other.pid, signal.SIGKILL)
        other.wait()
    assert "--allow-busy" in said and "lAUNCHED" not in said


@pytest.mark.parametrize("command", [["optimize"], ["verify", "c.json"]], ids=["optimize", "verify"])
def test_a_hang_is_ended_by_timeout_and_little_of_the_output_is_kept(drive, command):
    write_json("c.json", zero3(drive))
    line = ("sh", "-c", "head -c 300M /dev/zero | tr '\\0' x; echo; echo last words; sleep 99", "c.json")
    process = cli.start(*command, "--timeout=4", "--allow-busy", "--", *line, prefix=["prlimit", f"--fsize={MIB}"])
    said = cli.finish(process, 1).stderr
    assert "raise --timeout" in said and "last words\n" in said and len(said) < 6000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_at_any_moment_of_the_start_prints_no_exception(number):
    for seconds in (0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8):
        process = cli.start("optimize", "--", "sleep", "99")
        status = Path(f"/proc/{process.pid}/status")
        # Python catches SIGINT itself, and nvmebench then SIGTERM too.
        cli.wait_until(lambda status=status: int(status.read_text().split("SigCgt:")[1].split()[0], 16) >> 14 & 1)
        time.sleep(seconds)
        said = cli.interrupt(process, number).stderr
        assert "Interrupted" in said and "Traceback" not in said and "Error" not in said
