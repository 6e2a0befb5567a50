"""Models of which only a size, a few numbers or the tensors' names are known, and LoRA adapters without peft."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from nvmebench.errors import InputError
from nvmebench.units import round_up
from nvmebench.zero.models.model import Call, Model, Shapes

TOKEN_EMBEDDING = re.compile(r"(embed_tokens|wte|word_embeddings|embed_in|shared)\.weight$")
OUTPUT_LAYER = re.compile(r"(lm_head|embed_out)\.weight$")
_LAYER = re.compile(r"(?:.*?\.)??\d+(?=\.|$)")
_MAX_LAYERS, _MAX_EXPERTS = 2000, 1024


def _layer_of(call: Call) -> str:
    found = _LAYER.match(call.module)
    return found[0] if found else ""


def from_shapes(shapes: Shapes) -> Model:
    """One call for each module, and one more for the token embedding if it also serves as the output layer."""
    modules = defaultdict(list)
    for name in shapes:
        modules[name.rpartition(".")[0]].append(name)
    output = next(filter(OUTPUT_LAYER.search, shapes), None)
    if not output and (output := next(filter(TOKEN_EMBEDDING.search, shapes), None)):
        modules["lm_head"].append(output)
    outermost = tuple(modules.pop("", ()))
    calls: list[Call] = []
    for layer, group in groupby((Call(module, params=tuple(names)) for module, names in modules.items()), _layer_of):
        if layer:
            inner = tuple(call for call in group if call.module != layer)
            calls.append(Call(layer, params=tuple(modules.get(layer, ())), children=inner, checkpointed=True))
        else:
            calls += group
    return Model("", shapes, forward=Call("", params=outermost, children=tuple(calls)))


def _first(config: Mapping[str, Any], *keys: str) -> int:
    return int(next((config[key] for key in keys if config.get(key)), 0))


def _decoder(hidden: int, layers: int, inner: int, vocabulary: int, config: Mapping[str, Any]) -> Model:
    """A Llama-style stack; a GPT-2-style one where the config uses GPT-2's names."""
    heads = _first(config, "num_attention_heads") or 1
    head = _first(config, "head_dim") or hidden // heads
    queries, keys = head * heads, head * (_first(config, "num_key_value_heads") or heads)
    experts = _first(config, "num_local_experts", "num_experts", "n_routed_experts") or 1
    if not (0 < layers <= _MAX_LAYERS and 0 < experts <= _MAX_EXPERTS and min(hidden, inner, vocabulary, keys) > 0):
        raise ValueError("its sizes are missing or out of range")
    gated = "n_embd" not in config
    matrices = {"qkv": (3 * hidden, hidden)}
    if gated:
        matrices = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    matrices["o"] = (hidden, queries)
    for expert in range(experts):
        matrices |= {f"{part}{expert}": (inner, hidden) for part in ("gate", "up", "down")[not gated :]}
    shapes: Shapes = {"embed_tokens.weight": (vocabulary, hidden)}
    for layer in range(layers):
        shapes[f"layers.{layer}.norm.weight"] = (hidden,)
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in matrices.items()}
    if not config.get("tie_word_embeddings", not gated):
        shapes["lm_head.weight"] = (vocabulary, hidden)
    return replace(from_shapes(shapes), exact=False, stated_hidden_size=hidden)


def from_size(name: str, parameters: float) -> Model:
    if not 1e6 <= parameters <= 1e13:
        raise InputError(f"--model {name} is out of range. Give a size from 1M to 10T.")
    # Decoders have about 12 × hidden² parameters in a layer, and a layer for every 128 of hidden size.
    hidden = max(128, round((parameters * 128 / 12.5) ** (1 / 3) / 128) * 128)
    inner, vocabulary = round_up(int(hidden * 2.68), 128), min(32000, int(parameters / 8 / hidden))
    layers = max(1, round((parameters - 2 * vocabulary * hidden) / (4 * hidden**2 + 3 * hidden * inner)))
    return replace(_decoder(hidden, layers, inner, vocabulary, {}), guessed_because="only its size was given")


def from_numbers(name: str, config: Mapping[str, Any], because: str) -> Model:
    """A typical decoder with the sizes in this config.json, which transformers did not build."""
    try:
        config = config.get("text_config") or config.get("llm_config") or config
        hidden = _first(config, "hidden_size", "n_embd", "d_model")
        inner = _first(config, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
        layers = _first(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
        model = _decoder(hidden, layers, inner or 4 * hidden, _first(config, "vocab_size", "padded_vocab_size"), config)
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(
            f"--model {name} cannot be used: {because}, and it does not describe a decoder model ({error}). "
            "Give its safetensors files, a run of `nvmebench profile`, or a size such as 7B."
        ) from error
    return replace(model, guessed_because=because)


# The keys of adapter_config.json that decide shapes and calls. Others name code to import, or need real weights.
_SHAPING_KEYS = (
    *("r", "rank_pattern", "task_type", "bias", "lora_bias", "lora_dropout", "use_dora", "layer_replication"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices"),
)
# What architectures call their query and value projections, or the one that holds both.
_USUAL_TARGETS = ("q_proj", "v_proj", "q", "v", "query", "value", "c_attn", "query_key_value", "qkv", "qkv_proj")
_NOT_LINEAR = re.compile(r"embed|(^|\.)(wte|wpe|shared|lm_head)$")


def adapter_settings(name: str, adapter: Mapping[str, Any], rank: int | None) -> dict[str, Any]:
    """From adapter_config.json. `rank` is that of --lora."""
    kind, stated = adapter.get("peft_type"), adapter.get("r")
    if kind != "LORA" or not isinstance(stated, int) or stated < 1:
        raise InputError(
            f"--model {name} is no LoRA adapter: its peft_type is {kind!r} and its r is {stated!r}. "
            "Give a run of `nvmebench profile`, or the base model."
        )
    if rank and rank != stated:
        raise InputError(f"--model {name} is an adapter of rank {stated}, and --lora is {rank}. Leave out --lora.")
    return {key: adapter[key] for key in _SHAPING_KEYS if adapter.get(key) is not None}


def _targets(shapes: Shapes, wanted: object) -> list[str]:
    matrices = [name.removesuffix(".weight") for name in shapes if name.endswith(".weight") and len(shapes[name]) == 2]
    endings = tuple(f".{name}" for name in (wanted if isinstance(wanted, list) else () if wanted else _USUAL_TARGETS))
    named = [module for module in matrices if f".{module}".endswith(endings)]
    return named or [module for module in matrices if not _NOT_LINEAR.search(module)]


def with_adapters(model: Model, settings: Mapping[str, Any]) -> Model:
    """With the calls that peft makes: the frozen layer, then the adapter's two matrices."""
    rank, targets = settings["r"], _targets(model.shapes, settings.get("target_modules"))
    if not targets:
        raise InputError(f"--model {model.name} has no linear layer for LoRA to adapt. Leave out --lora.")
    adapters: dict[str, Shapes] = {}
    for module in targets:
        outputs, inputs = model.shapes[f"{module}.weight"]
        adapters[module] = {f"{module}.lora_A.weight": (rank, inputs), f"{module}.lora_B.weight": (outputs, rank)}
    last_of = {name.rpartition(".")[0]: name for name in model.shapes}
    follows = {last_of[module]: added for module, added in adapters.items()}
    shapes: Shapes = {}
    for name, shape in model.shapes.items():
        shapes |= {name: shape, **follows.get(name, {})}

    def adapted(call: Call) -> Call:
        call = replace(call, children=tuple(map(adapted, call.children)))
        if call.module not in adapters:
            return call
        names = tuple(adapters[call.module])
        base = replace(call, module=f"{call.module}.base_layer", checkpointed=False)
        added = (Call(name.removesuffix(".weight"), "Linear", (name,)) for name in names)
        # peft reads the first matrix's dtype before calling it.
        return replace(call, params=names[:1], external=names[:1], children=(base, *added))

    kinds = sorted({module.rpartition(".")[2] for module in targets})
    where = "every linear layer" if len(kinds) > len(_USUAL_TARGETS) or kinds[0].isdecimal() else ", ".join(kinds)
    note = f"LoRA is taken to adapt {where}, going by the tensors' names. With peft and a config.json, peft decides."
    return replace(
        model,
        shapes=shapes,
        frozen=frozenset(model.shapes),
        forward=model.forward and adapted(model.forward),
        notes=(*model.notes, note),
    )
