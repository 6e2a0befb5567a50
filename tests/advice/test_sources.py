"""`apply` and `check` on scripts, templates and launchers' files."""

import json
import os
import re
from contextlib import nullcontext
from pathlib import Path

import pytest

from nvmebench import apply_settings, check_config
from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.commands.recommendation import read_recommendation
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.zero.checks.findings import CHECK_CODES
from nvmebench.zero.keys import PARAM
from nvmebench.zero.reading import read_job
from nvmebench.zero.traffic import derive_workload
from tests.support import cli
from tests.support.jobs import write_json, zero3

TUNED = Setting(queue_depth=32, intra_op_parallelism=4)
OFFLOAD = '"offload_optimizer": {"device": "nvme", "nvme_path": "."}'
CONFIG = f'{{"zero_optimization": {{"stage": 3, {OFFLOAD}}}}}'
CHECKPOINT_CODES = [code for code in CHECK_CODES if code.startswith("checkpoint-")]
ACCELERATE = "distributed_type: DEEPSPEED\nnum_processes: 16\nnum_machines: 2\ndeepspeed_config:\n"


@pytest.fixture(autouse=True)
def _best():
    write_json("best.json", {"aio": TUNED.as_dict()})


def write(name, text):
    Path(name).write_text(text, newline="")
    return Path(name)


def said(result, *severities):
    return " ".join(f"{f.key}: {f}" for f in result.findings if f.severity in (severities or ("warning", "error")))


EDITABLE = [
    ("t.py", f"import torch\nds = {CONFIG}\nraise SystemExit\n"),
    ("t.py", f"hyper = {{'train_batch_size': 8}}\nargs = TrainingArguments(deepspeed={CONFIG})\n"),
    ("t.py", f"class A:\n    def f(self):\n        self.c: dict = {CONFIG}\n        self.c['steps_per_print'] = 5\n"),
    ("t.py", f"strategy = dict(type='DeepSpeedStrategy', config={CONFIG})\n"),
    (
        "t.py",
        f'io = {{"queue_depth": 2}}\nzero = {{"stage": 3, {OFFLOAD}}}\nc = dict(zero_optimization=zero, aio=io)\n',
    ),
    ("t.py", f'c = json.loads("""\n{CONFIG}\n""")\n'),
    ("t.py.bak", f"c = {CONFIG}"),
    ("train", f"#!/usr/bin/env python3\nc = {CONFIG}"),
    ("no-suffix", f"c = {CONFIG}"),
    ("no-suffix", f"cat > ds.json <<EOF\n{CONFIG}\nEOF\n"),
    (
        "j.sbatch",
        f"#SBATCH -N 2\ncat <<EOF\nusage: deepspeed: x: y\nEOF\ncat <<EOF >$C\n{CONFIG}\nEOF\nrun --deepspeed $C\n",
    ),
    ("j.sh", f"cat <<EOF >a.json\r\n{CONFIG}\r\nEOF\r\n"),
    ("j.sh", f"echo '{CONFIG}' > ds.json\n"),
    ("j.sh", f"python - <<'PY'\nimport json\nc = {CONFIG}\nPY\n"),
    ("j.sh", f"sbatch <<'JOB'\n#!/bin/bash\ncat > ds.json <<EOF\n{CONFIG}\nEOF\nJOB\n"),
    ("j.sh", f"if x; then\n\tcat > t.yaml <<-EOF\n\tbase_model: $M\n\tdeepspeed:\n\t  {CONFIG[1:-1]}\n\tEOF\nfi\n"),
    ("hydra.yaml", f"train_batch_size: 8\nimpl:\n  ds_config: {CONFIG}\n"),
    ("t.py", f"names = {{'a': 1}}\nc = {CONFIG}\nplugin.config['zero_optimization']['overlap_comm'] = True"),
    ("t.py", f"c = {CONFIG}\ndel c['zero_optimization']['mine']"),
    ("j.sh", f"cat >train.yaml <<E\ntrain_batch_size: 8\nE\ncat >ds.json <<E\n{CONFIG}\nE\n"),
    ("own.yaml", f"model: gpt2\ndeepspeed: {CONFIG.replace('3', '3, sub_group_size: 1e9')}"),
    ("ds.json.j2", CONFIG.replace("3", "{{ stage }}")),
]


@pytest.mark.parametrize(("name", "text"), EDITABLE)
def test_the_config_is_found_edited_and_checked(name, text):
    path = write(name, text)
    assert apply_settings("best.json", path, fresh=True).edit.written
    job = read_job(path)
    assert (job.aio, job.stage, job.get("zero_optimization.offload_optimizer.device")) == (TUNED, 3, "nvme")
    assert not apply_settings("best.json", path).edit.written
    assert check_config(path, ignore=["batch-size-missing"]).will_run


@pytest.mark.parametrize(("name", "text"), [EDITABLE[0], EDITABLE[10], EDITABLE[16]])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("latin-1", "\n")])
def test_a_script_keeps_its_encoding_and_line_ends(name, text, encoding, newline):
    write(f"clean-{name}", f"# größe\n{text}")
    Path(name).write_bytes(f"# größe\n{text}".replace("\n", newline).encode(encoding))
    for path in (name, f"clean-{name}"):
        apply_settings("best.json", path, fresh=True)
    assert Path(name).read_bytes() == Path(f"clean-{name}").read_text().replace("\n", newline).encode(encoding)


def test_fix_repairs_a_script_in_its_own_spelling():
    path = write("t.py", "c = {'aio': {'num_threads': 2, 'single_submit': 'false', 'block_size': 4e6 / 2},\n")
    write("t.py", path.read_text() + "     'zero_optimization': {'stage': 3, 'reduce_sactter': flag}}\n")
    check_config(path, fix=True)
    assert path.read_text() == (
        "c = {'aio': {'intra_op_parallelism': 2, 'single_submit': False, 'block_size': 2000000},\n"
        "     'zero_optimization': {'stage': 3, 'reduce_scatter': flag}}\n"
    )


@pytest.mark.parametrize(
    ("name", "text", "choices"),
    [
        ("t.py", f"train = {CONFIG}\ndef for_eval():\n    return {CONFIG}\n", ["train", "for_eval"]),
        ("t.py", f"if a:\n    c = {CONFIG}\nelse:\n    c = {CONFIG}\n", ["2", "4"]),
        ("t.py", f"both = [{CONFIG}, {CONFIG}]\n", ["1.1", "1.2"]),
        ("j.sh", f"cat >a.json <<E\n{CONFIG}\nE\ncat >$DIR/b.json <<E\n{CONFIG}\nE\n", ["a.json", "4"]),
        ("h.yaml", f"actor: {CONFIG}\ncritic:\n  ds: {CONFIG}\n", ["actor", "critic.ds"]),
    ],
)
def test_several_configs_are_listed_and_one_can_be_chosen(name, text, choices):
    write(name, text)
    for given, problem in ((name, "has 2 DeepSpeed configs"), (f"{name}:other", "has no config 'other'")):
        with pytest.raises(InputError, match=problem) as refusal:
            apply_settings("best.json", given)
        assert re.findall(rf"(?m)^  {name}:(\S+)", str(refusal.value)) == choices
    apply_settings("best.json", f"{name}:{choices[1]}", fresh=True)
    assert [read_job(Path(f"{name}:{choice}")).aio for choice in choices] == [DEFAULTS, TUNED]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.py", f"c = {{**base, {CONFIG[1:]}", "line 1: this config is assembled at run time.*tuned_config"),
        ("t.py", f"c = {CONFIG}\nc.update(extra)", "line 2 merges other keys.*tuned_config"),
        ("t.py", f"c = {CONFIG}\nc[key] = 1", "line 2 merges other keys"),
        ("t.py", f"c = load()\nc.update({CONFIG})", "merged into another"),
        ("t.py", f"c = {CONFIG}\nif x:\n    c['aio'] = io", "aio is set on line 3, at run time.*tuned_config"),
        ("t.py", f"def f():\n    return {CONFIG}\nd = f().copy()\nd |= dict(aio={{}})", "aio is set on line 4"),
        ("t.py", f"c = {CONFIG}\ndef f(d):\n    d.setdefault('aio', {{}})\nf(c)", "aio is set on line 3"),
        ("t.py", f"c = {CONFIG}\nplugin.state.config['aio']['queue_depth'] = 1", "aio is set on line 2"),
        ("t.py", "import deepspeed\ndeepspeed.initialize(config=build(a))", r"line 2: .*`build\(a\)`.*tuned_config"),
        ("t.py", "DeepSpeedStrategy(**options)", "arguments of DeepSpeedStrategy come from elsewhere"),
        ("t.py", "c = {}\nc['zero_optimization'] = z\nc.update(more)", "assembled at run time"),
        ("t.py", "text = f'{{\"zero_optimization\": {z}}}'", "line 1 has zero_optimization, but in no form"),
        ("t.py", "x = 1\nprint 'old'", "line 2: .*Correct the Python"),
        ("t.py", "# zero_optimization\nhyper = {'train_batch_size': 8}", "neither holds nor names one"),
        ("j.sh", f"\ncat >c.json <<E\n{CONFIG[:-1]},\n$MORE\n}}\nE", r"line 4: `\$MORE` is not one key's value"),
        ("j.sh", '\ncat >c.json <<E\n{\n"zero_optimization" 3}\nE', "line 4: .*Correct the syntax"),
        ("j.sh", 'echo "{\\"zero_optimization\\": $Z}" >c.json', "line 1 has zero_optimization, but in no form"),
        ("j.sh", f"python - <<E\nc = {CONFIG}\nprint('$X')\nE", "this heredoc is a program"),
        ("j.sh", "deepspeed t.py --deepspeed $1", r"from \$\{1\}, which is known only at run time"),
        ("j.sh", "# deepspeed t.py --deepspeed best.json\nls", "neither holds nor names one"),
        ("j.sh", f"cat >c.json <<E\n{CONFIG[:-1]}\nE\necho }} >> c.json", "line 1: .*from several pieces"),
        ("j.sh", f"Z=$(cat <<E\n{CONFIG[1:-1]}\nE\n)", "line 1: .*from several pieces"),
        ("j.sh", "echo '{\"zero_optimization\": '$Z'}' >c.json", "line 1 has zero_optimization, but in no form"),
        ("j.sh", "python t.py --use_deepspeed --zero_stage 3", "neither holds nor names one"),
        ("j.sh", f"cat >c.json <<E\n{CONFIG}\nE \nrun $X", "line 1: the shell never finds the end of this heredoc"),
        ("j.sh", "deepspeed t.py --deepspeed j.sh", "points back"),
        ("c.json", f'{CONFIG[:-1]}\n{{% if x %}}, "a": 1{{% endif %}}}}', "line 2: `{% if x %}` is not one key's"),
        ("c.yaml", "aio: {}\n{% if x %}\na: 1\n{% endif %}\n", "line 2: `{% if x %}` is not one key's"),
        ("c.json", '{{\n"zero_optimization": {{"stage": {s}}}}}', "doubles its braces"),
        ("c.yaml", "deepspeed: ${paths.ds}", "known only at run time"),
        ("a.yaml", "distributed_type: FSDP\nnum_processes: 2", "does not set up DeepSpeed"),
        ("n.ipynb", json.dumps({"cells": [{"source": [f"c = {CONFIG}"]}]}), "is a notebook.*tuned_config"),
    ],
)
def test_what_cannot_be_edited_gets_a_true_message_and_is_untouched(name, text, cause):
    with pytest.raises(InputError, match=cause):
        apply_settings("best.json", write(name, text), force=True)
    assert (Path(name).read_text(), len(os.listdir())) == (text, 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.py", "PATH = 'ds.json'\nargs = SFTConfig(deepspeed=PATH)"),
        ("t.py", "print(open('ds.json', encoding='windows-1252').read())\nSFTConfig(deepspeed='ds.json')"),
        ("j.sh", 'D=.\nC=$D/ds.json\nARGS="--deepspeed --deepspeed_config ${C}"\nrun $ARGS'),
        ("j.sh", "accelerate launch \\\n  --config_file a.yaml t.py"),
        ("j.sh", f"cat >made.yaml <<E\n{ACCELERATE}  deepspeed_config_file: ds.json\nE\n"),
    ],
)
def test_a_script_leads_to_the_file_that_it_names(name, text):
    write("a.yaml", f"{ACCELERATE}  deepspeed_config_file: ds.json")
    write("ds.json", CONFIG)
    assert apply_settings("best.json", write(name, text), fresh=True).edit.path == Path("ds.json")
    assert (read_job(Path("ds.json")).aio, Path(name).read_text()) == (TUNED, text)


LARGE_BLOCKS = '"aio": {"block_size": 2097152}'


@pytest.mark.parametrize(
    ("name", "zero"),
    [
        ("c.json", f'{{"stage": STAGE, {OFFLOAD}}}'),
        ("c.json", f'{{"stage": "{{{{ stage }}}}", {OFFLOAD}}}'),
        ("c.json", f'{{"stage": "three", {OFFLOAD}}}'),
        ("c.json", '{"stage": 3, "offload_optimizer": {"device": "DEVICE"}}'),
        ("c.json", '{"stage": 3, "offload_optimizer": $OFFLOAD}'),
        ("c.json", '{"stage": 3, "offload_$PART": {"device": "nvme"}, "x": $X}'),
        ("c.json", "${ZERO}"),
        ("c.yaml", f'{{"stage": {{{{ stage }}}}, {OFFLOAD}}}'),
        ("t.py", '{"stage": args.stage, "offload_optimizer": {"device": "nvme" if big else "cpu"}}'),
        ("t.py", '{"stage": 3, **offload}'),
        ("t.py", '{"stage": 2}}\nz = c["zero_optimization"]\nz.update(stage=3, offload_optimizer=o)\n{1: 1'),
    ],
)
def test_an_unknown_value_leaves_the_resume_guard_on(name, zero):
    path = write(name, f'{"c = " if name == "t.py" else ""}{{{LARGE_BLOCKS}, "zero_optimization": {zero}}}')
    with pytest.raises(NvmebenchError, match="moves the swap threshold from 2 MiB"):
        apply_settings("best.json", path)
    result = apply_settings("best.json", path, force=True)
    assert "moves the swap threshold" in said(result)
    assert not re.search("stage 0|no effect", said(result))


def test_a_placeholder_in_aio_is_overwritten_only_by_force_and_then_with_a_warning():
    path = write("j.sh", f'cat <<E\n{CONFIG[:-1]}, "aio": {{"block_size": $BS}}}}\nE\n')
    with pytest.raises(NvmebenchError, match=r"aio.block_size is \$BS.*spoil a resume"):
        apply_settings("best.json", path)
    assert "may move the swap threshold" in said(apply_settings("best.json", path, force=True))


def test_no_error_or_repair_rests_on_a_placeholder(tmp_path):
    config = zero3(tmp_path, train_batch_size=8, aio={"queue_depth": 8, "overlap_events": True, "thread_count": 1})
    text = json.dumps(config, indent=1)
    for match in re.finditer(r'(?<=": )[^{\n]+?(?=,?\n)|(?<=": )\{[^{}]*\}', text):
        template = text[: match.start()] + "${VALUE}" + text[match.end() :]
        result = check_config(write("j.sh", f"cat <<E\n{template}\nE"), ranks=1)
        assert re.fullmatch("(memlock: .*)?", said(result, "error")), template
    path = write("c.json", CONFIG.replace('"."', '".", "buffer_count": COUNT, "pipeline_read": true'))
    assert check_config(path, fix=True, model="125M").fixed == []
    path = write("c.json", json.dumps(zero3(tmp_path, zero={"sub_group_size": "${SIZE}"}, param=None)))
    result = check_config(path, model="70B", ranks=512)
    assert re.search("RAM: .* depends on zero_optimization.sub_group_size", said(result, "warning"))
    assert "zero_optimization.sub_group_size (${SIZE})" in " ".join(result.not_checked)


def test_an_unknown_device_gives_no_estimate_of_zero():
    result = check_config(write("c.json", CONFIG.replace('"nvme"', '"${DEVICE}"')), model="1B")
    assert result.estimates is None
    assert "what is offloaded is not known" in " ".join(result.not_checked)


@pytest.mark.parametrize(
    ("path", "severity", "words"),
    [
        ("~/swap", "warning", "expands neither"),
        ("${TMPDIR}/swap", "warning", "expands neither"),
        ("/scratch/$USER", "warning", "expands neither"),
        ("/mnt/a,/mnt/b", "warning", "takes one path.*RAID-0"),
        ("/mnt/a:/mnt/b", "warning", "takes one path.*RAID-0"),
        (["/mnt/a", "/mnt/b"], "error", "takes one path.*RAID-0"),
    ],
)
def test_a_path_that_deepspeed_takes_literally_is_named_and_left_alone(path, severity, words):
    config = zero3(".", param=None)
    config["zero_optimization"]["offload_optimizer"]["nvme_path"] = path
    (finding,) = check_config(write_json("c.json", config), fix=True, ignore=CHECKPOINT_CODES).findings
    assert finding.severity == severity and re.search(words, str(finding))
    assert json.loads(Path("c.json").read_text()) == config


def test_a_path_that_the_locale_cannot_spell_is_an_error():
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "PYTHONUTF8=1" in cli.run("check", write_json("c.json", zero3("/mnt/é")), env=ascii_only, expect=1).stdout


def test_the_shell_expands_a_path_only_in_a_heredoc_with_an_unquoted_delimiter():
    body = CONFIG.replace('"."', '"$SWAP"')
    assert said(check_config(write("j.sh", f"cat <<E\n{body}\nE"), ignore=CHECKPOINT_CODES)) == ""
    assert "expands neither" in said(check_config(write("j.sh", f"cat <<'E'\n{body}\nE")))


@pytest.mark.parametrize(
    ("name", "text", "ranks", "element_bytes"),
    [
        ("a.yaml", f"mixed_precision: bf16\n{ACCELERATE}  zero_stage: 3", (8, 2), 2),
        ("j.sh", "accelerate launch --num_processes 4 --mixed_precision=no --config_file a.yaml", (2, 2), 4),
        ("j.sh", "accelerate launch --config_file a.yaml t.py --num_processes 4", (8, 2), 2),
        ("j.sh", "accelerate launch --num_processes $N --config_file a.yaml", (1, 1), 2),
        ("j.sh", f"cat >$C <<E\n{CONFIG}\nE\ncat <<E\n{ACCELERATE}  deepspeed_config_file: ${{C}}\nE", (8, 2), 4),
        ("l.yaml", "trainer: {strategy: deepspeed_stage_3, devices: [0, 1], num_nodes: 3, precision: 16}", (2, 3), 2),
        (
            "t.py",
            f"c = {CONFIG}\nL.Trainer(strategy=DeepSpeedStrategy(config=c), devices=4, precision='bf16')",
            (4, 1),
            2,
        ),
        ("s.yaml", "model: m\ntorch_dtype: float32\ndeepspeed: zero3\nENV: {NPROC_PER_NODE: 4}", (4, 1), 4),
        ("x.yaml", f"base_model: m\nbf16: true\ndeepspeed: {CONFIG}", (1, 1), 2),
    ],
)
def test_ranks_and_precision_come_from_the_launchers_settings(name, text, ranks, element_bytes):
    write("a.yaml", f"mixed_precision: bf16\n{ACCELERATE}  zero_stage: 3")
    result = check_config(write(name, text))
    assert ((result.ranks, result.nodes), read_job(Path(name)).element_bytes) == (ranks, element_bytes)
    assert check_config(name, ranks=5).ranks == 5


def test_the_launchers_accumulation_multiplies_the_reads_in_a_sweeps_workload():
    config = CONFIG.replace("offload_optimizer", "offload_param")

    def read_bytes(steps):
        path = write("x.yaml", f"base_model: m\ngradient_accumulation_steps: {steps}\ndeepspeed: {config}")
        return derive_workload(read_job(path), None)[0].traffic[0].read_bytes

    assert read_bytes(4) > 3 * read_bytes(1)


NVME = "offload_parameters=True, offload_params_device='nvme'"


@pytest.mark.parametrize(
    ("name", "text", "step"),
    [
        (
            "a.yaml",
            f"{ACCELERATE}  zero_stage: 3\n  offload_param_device: nvme",
            "a.yaml, line 6: remove offload_param_d",
        ),
        ("a.yaml", f"{ACCELERATE}  zero_optimization: {{stage: 3}}", "line 5: remove zero_optimization"),
        ("j.sh", "accelerate launch --use_deepspeed \\\n --zero_stage 3 t.py", "line 2: remove --zero_stage"),
        ("t.py", "DeepSpeedPlugin(zero_stage=3)", "the argument `hf_ds_config='ds.json'`"),
        ("t.py", f"DeepSpeedStrategy(\nstage=3, {NVME}, nvme_path=args.p)", "t.py, line 2: remove nvme_path"),
        ("t.py", "Trainer(strategy='deepspeed_stage_3_offload_nvme')", "(config='ds.json', remote_device='nvme')"),
        ("l.yaml", "strategy:\n  _target_: pl.DeepSpeedStrategy\n  stage: 3", "under strategy, set `config: ds.json`"),
        ("s.yaml", "model: m\ndeepspeed: zero3_offload", "line 2: replace zero3_offload with ds.json"),
        ("s.yaml", f"model: m\ndeepspeed: '{CONFIG}'", "line 2: replace the value of deepspeed with ds.json"),
        ("j.sh", "swift sft --deepspeed zero3", "line 1: replace zero3 with ds.json"),
    ],
)
def test_a_form_that_cannot_carry_the_settings_is_written_out_with_the_lines_to_change(tmp_path, name, text, step):
    for output in (None, name):
        with pytest.raises(InputError, match=r"--output ds_config\.json"):
            apply_settings("best.json", write(name, text), output=output)
    result = apply_settings("best.json", name, output="ds.json", offload=["param"], nvme_path=tmp_path, fresh=True)
    assert step in "\n".join(result.steps)
    job = read_job(Path("ds.json"))
    assert (job.aio, job.swaps(PARAM), job.nvme_path(PARAM)) == (TUNED, True, str(tmp_path))
    assert json.loads(Path("ds.json").read_text()) == job.config
    assert Path(name).read_text() == text


def test_options_that_are_known_only_at_run_time_are_not_written_out():
    with pytest.raises(InputError, match=r"nvme_path is args\.path.*Give --nvme-path"):
        apply_settings(
            "best.json", write("t.py", f"DeepSpeedStrategy(stage=3, {NVME}, nvme_path=args.path)"), output="d.json"
        )
    assert not Path("d.json").exists()


@pytest.mark.parametrize(
    ("name", "text", "severity", "words"),
    [
        ("a.yaml", f"{ACCELERATE}  {CONFIG[1:-1]}", "error", "ignores zero_optimization.*stage 2 with no offload"),
        ("a.yaml", f"num_processes: 2\ndeepspeed_config: {CONFIG}", "error", "without distributed_type.*ignores zero_"),
        ("a.yaml", f"{ACCELERATE}  zero_stage: 3\n  offload_param_device: nvme", "error", "offload_param.nvme_path"),
        ("t.py", "DeepSpeedStrategy(stage=3, offload_params_device='nvme')", "error", "unless offload_parameters"),
        ("t.py", f"DeepSpeedStrategy(stage=3, config={CONFIG})", "warning", "ignores the strategy's stage"),
        ("t.py", f"DeepSpeedStrategy(stage=3, {NVME}, thread_count=4)", "warning", "aio.thread_count: .* ignores"),
        (
            "t.py",
            f"c = {CONFIG}\nc['zero_optimization']['stage'] = 2",
            "warning",
            "line 2 sets zero_optimization.stage",
        ),
        ("s.yaml", "model: m\ndeepspeed: zero3_offload", "warning", "preset of ms-swift's.*JSON file of your own"),
    ],
)
def test_check_says_what_the_launcher_makes_of_a_file(name, text, severity, words):
    assert re.search(words, said(check_config(write(name, text)), severity))


PRINTED = (
    'Best performance (GB/sec): read = 3.5\n{\n   "aio": {\n      "num_threads": 8,\n      "queue_depth": 32\n   }\n}'
)


@pytest.mark.parametrize("label", ["    ", "\t", "0: ", " 12: ", "node-1: ", "[rank0]:", "> ", "2026-01-01T10:00:00Z "])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_ds_nvme_tunes_output_is_read_with_an_indent_or_labels(label, newline):
    text = newline.join(label + line for line in PRINTED.splitlines())
    assert read_recommendation(write("out.txt", text)).values == {"intra_op_parallelism": 8, "queue_depth": 32}


def test_of_sruns_mixed_lines_one_result_is_read_and_several_are_refused():
    def mixed(other):
        return write("out.txt", "".join(f"0: {line}\n1: {other or line}\n" for line in PRINTED.splitlines()))

    assert read_recommendation(mixed("waiting")).values["queue_depth"] == 32
    with pytest.raises(InputError, match="results of 2 tasks"):
        read_recommendation(mixed(None))
    with pytest.raises(InputError, match="cut off"):
        read_recommendation(write("out.txt", PRINTED[:-9]))


def test_a_dash_reads_standard_input_and_apply_then_prints_the_config_alone():
    with write("t.py", f"c = {CONFIG}\r\n").open() as stream:
        printed = cli.run("apply", "best.json", "-", "--fresh", stdin=stream)
    with Path("best.json").open() as stream:
        cli.run("apply", "-", "t.py", "--fresh", stdin=stream)
    assert printed.stdout == Path("t.py").read_text() and "resume" in printed.stderr
    with write("c.json", CONFIG.replace("stage", "stag")).open() as stream:
        assert "A job with <stdin> would fail" in cli.run("check", "-", stdin=stream, expect=1).stdout


@pytest.mark.parametrize("name", ["best", "config", "output", "nvme_path"])
def test_apply_refuses_an_empty_path(name):
    with pytest.raises(InputError, match="it is empty"):
        apply_settings(**{"best": "best.json", "config": write("c.json", CONFIG), name: ""})
    assert Path("c.json").read_text() == CONFIG


@pytest.mark.parametrize("name", ["best", "config", "model"])
def test_check_refuses_an_empty_path(name):
    with pytest.raises(InputError, match="it is empty"):
        check_config(**{"config": write("c.json", CONFIG), name: ""})


@pytest.mark.parametrize("aio", [None, {}, {"queue_depth": 8}, {"queue_depth": 16}])
def test_no_gain_does_not_edit_a_file_just_to_add_defaults(aio):
    result = write_json("best.json", {"schema": 1, "aio": DEFAULTS.as_dict(), "verdict": "no-gain"})
    config = write_json("c.json", zero3("/mnt/nvme", **({} if aio is None else {"aio": aio})))
    assert apply_settings(result, config).edit.diff == ""
    assert sorted(os.listdir()) == ["best.json", "c.json"]


LAUNCH = "deepspeed train.py --deepspeed ds.json\n"
OWN_FOLDER = 'HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)'


@pytest.mark.parametrize(
    ("script", "text", "files", "edited"),
    [
        ("../other/run.sh", LAUNCH, ["../other"], "../other"),
        ("../other/run.sh", LAUNCH, [".", "../other"], None),
        ("../other/run.sh", LAUNCH, ["."], None),
        ("../other/run.sh", f'cd "$(dirname "$0")"\n{LAUNCH}', [".", "../other"], "../other"),
        ("scripts/run.sh", LAUNCH, [".", ".."], "."),
        (
            "scripts/run.sh",
            f"{OWN_FOLDER}\ncd $HERE/../a\n{LAUNCH}",
            [".", "a"],
            "a",
        ),
        ("run.sh", f"cd a || exit\ncd b && {LAUNCH}cd ..\n", [".", "a", "a/b"], "a/b"),
        ("run.sh", f"JOB=a\npushd $JOB >/dev/null\n{LAUNCH}", [".", "a"], "a"),
        ("run.sh", f"cd $SLURM_SUBMIT_DIR\n# cd a\n{LAUNCH}", [".", "a"], "."),
        ("run.sh", f"cd a && {LAUNCH.strip()} && cd ..", [".", "a"], "a"),
        ("run.sh", f"#SBATCH --chdir=a\n{LAUNCH}", [".", "a"], "a"),
        ("run.sh", f"cd a\ncd $SLURM_SUBMIT_DIR\n{LAUNCH}", [".", "a"], "."),
        ("run.sh", f"train() {{\n{LAUNCH}}}\ncd a\ntrain\n", [".", "a"], None),
        ("run.sh", 'ARGS="--deepspeed ds.json"\ncd a\ndeepspeed train.py $ARGS\n', [".", "a"], None),
        ("run.sh", f"cd a\n{LAUNCH}cd ../b\n{LAUNCH}", [".", "a", "b"], None),
        ("run.sh", f"srun --chdir a {LAUNCH}", [".", "a"], None),
        ("run.sh", f"cd a\n{LAUNCH}", ["."], None),
        ("run.sh", f'cd "$1"\n{LAUNCH}', [".", "a"], None),
        ("run.sh", f"if [ -d a ]; then cd a; fi\n{LAUNCH}", [".", "a"], None),
        ("train.py", 'import os\nos.chdir("a")\nTrainingArguments(deepspeed="ds.json")\n', [".", "a"], None),
    ],
)
def test_apply_edits_the_file_that_the_script_would_use_or_none(monkeypatch, script, text, files, edited):
    best = Path("best.json").absolute()
    Path("here").mkdir()
    monkeypatch.chdir("here")
    for folder in (Path(script).parent, *map(Path, files)):
        folder.mkdir(parents=True, exist_ok=True)
    for folder in files:
        write(f"{folder}/ds.json", CONFIG)
    write(script, text)
    with nullcontext() if edited else pytest.raises(InputError, match="directly"):
        apply_settings(best, script, fresh=True)
    assert [folder for folder in files if Path(folder, "ds.json").read_text() != CONFIG] == [edited] * bool(edited)
