"""The short cuts for models with very many tensors give what the long way gives."""

import random
from dataclasses import replace
from functools import cached_property

import pytest

from nvmebench.zero import fetching
from nvmebench.zero.job import Job
from nvmebench.zero.layout import Layout
from nvmebench.zero.models.guessing import from_numbers, with_adapters
from nvmebench.zero.models.model import job_flags

SIZES = {"hidden_size": 1024, "moe_intermediate_size": 1024, "n_routed_experts": 24, "num_hidden_layers": 9}
SIZES |= {"vocab_size": 8000, "num_attention_heads": 8}


def drawn_model(draw):
    model = from_numbers("config.json", {**SIZES, "tie_word_embeddings": draw.random() < 0.5}, "it is made up")
    flags = draw.choice([{}, {"gradient_checkpointing": True}, {"inference": True}, {"lora": 8}])
    return replace(with_adapters(model, {"r": 8}) if "lora" in flags else model, flags=job_flags(**flags))


def drawn_job(draw, model):
    param = {"device": draw.choice(["nvme", "nvme", "cpu"]), "max_in_cpu": draw.choice([0, 10**8, 2 * 10**8])}
    zero = {
        "stage": draw.choice([3, 3, 3, 3, 2]),
        "offload_param": {**param, "buffer_count": draw.choice([2, 5, 20])},
        "offload_optimizer": {"device": draw.choice(["nvme", "cpu"])},
        "sub_group_size": draw.choice([10**5, 10**7]),
        "stage3_max_reuse_distance": draw.choice([0, 4 * 10**6, 10**7]),
        "stage3_max_live_parameters": 4 * 10**6,
        "stage3_prefetch_bucket_size": draw.choice([0, 10**6, 5 * 10**6]),
        "stage3_param_persistence_threshold": draw.choice([0, 10**5]),
    }
    aio = {"block_size": draw.choice([1, 1, 1, 4]) << 20, "intra_op_parallelism": draw.choice([1, 3])}
    config = {"bf16": {"enabled": draw.random() < 0.7}, "zero_optimization": zero, "aio": aio}
    config["gradient_accumulation_steps"] = draw.choice([1, 3])
    return Job(config, None, model=model, ranks=draw.choice([1, 2]), under_run=draw.random() < 0.3)


def answers(job):
    found = fetching.Fetching(job.layout)
    read_bytes = sum(job.layout.swapped_params[name] * count for name, count in found.steady_state.reads.items())
    gathered = found.steady_state.most_gathered_elements
    return found.outcome(found.limits), found.needed_buffers(found.limits), read_bytes, gathered


@pytest.mark.parametrize("seed", range(24))
def test_a_replay_without_the_repeated_layers_and_experts_agrees_with_a_whole_one(monkeypatch, seed):
    draw = random.Random(seed)
    job = drawn_job(draw, drawn_model(draw)).changed({"zero_optimization.stage": 3})
    whole, whole_length = answers(job), len(fetching.Fetching(job.layout)._traces[0].events)
    monkeypatch.setattr(fetching, "MOST_REPLAYED_TENSORS", 0)
    assert answers(job) == whole
    assert len(fetching.Fetching(job.layout)._traces[0].events) < whole_length


def test_what_the_configs_of_one_model_share_is_what_each_would_work_out_alone():
    draw = random.Random(0)
    adapted = with_adapters(drawn_model(draw), {"r": 256, "target_modules": ["q", "up3"]})
    names = [name for name, value in vars(Layout).items() if isinstance(value, cached_property)]
    for model in (drawn_model(draw), adapted):
        for job in [drawn_job(draw, model) for _ in range(60)]:
            alone = replace(job, model=replace(model)).layout
            assert {name: getattr(job.layout, name) for name in names} == {name: getattr(alone, name) for name in names}
