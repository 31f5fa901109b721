"""The quantization config of compressed-tensors, read and written.

Where the format cannot say what a layer does, or its other readers could not run it, the config tells them the nearest
thing, and holds the exact groups once more under "fp8ir".
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from fp8ir.models.checkpoints.folder import CONV1D_WEIGHTS
from fp8ir.models.checkpoints.patterns import Matcher, exact_or_regex
from fp8ir.models.checkpoints.rules import Rules, Storage, everything
from fp8ir.models.checkpoints.settings import Settings
from fp8ir.models.scheme import ROW, TENSOR, MatrixBlock, Scheme

_FORMATS = ["float-quantized", "naive-quantized", "mixed-precision"]
_EXACT, _VERSION = "fp8ir", 1


def read_rules(settings: Settings) -> Rules:
    settings.choice("format", _FORMATS, _FORMATS[0])
    if settings.values.get("transform_config"):
        raise settings.refuse("transform_config", "only checkpoints without transforms")
    if settings.values.get("sparsity_config"):
        settings.child("sparsity_config").choice("format", ["dense"])
    if settings.has(_EXACT):
        settings = settings.child(_EXACT)
        if settings.size("version") != _VERSION:
            raise settings.refuse("version", f"{_VERSION}. Upgrade fp8ir")
    listed = settings.child("config_groups")
    groups = [group for group in map(listed.child, listed.values) if group.has("weights")]
    by_name: list[tuple[Matcher, Storage]] = []
    by_pattern: list[tuple[Matcher, Storage]] = []
    by_class: list[tuple[Matcher, Storage]] = []
    for group in reversed(groups):
        storage, targets = _storage(group), group.names("targets")
        by_name.append((set(targets).__contains__, storage))
        by_pattern.append((exact_or_regex(group, "targets"), storage))
        if "Linear" in targets:
            by_class.append((everything, storage))
    extra_file = CONV1D_WEIGHTS if settings.get("conv1d_weights", bool, False) else None
    return Rules(exact_or_regex(settings, "ignore"), [*by_name, *by_pattern, *by_class], extra_file)


def _storage(group: Settings) -> Storage:
    group.choice("format", _FORMATS, _FORMATS[0])
    if group.has("output_activations"):
        raise group.refuse("output_activations", "only checkpoints whose layers' outputs are not quantized")
    weights = group.child("weights")
    weights.choice("dynamic", [False], False)
    scheme = Scheme(_block(weights, ["tensor", "channel", "group", "block"]), None)
    if not group.has("input_activations"):
        return Storage(scheme)
    inputs = group.child("input_activations")
    static = not inputs.get("dynamic", bool, False)
    scheme = replace(
        scheme,
        input_block=_block(inputs, ["tensor"] if static else ["tensor", "token", "group"]),
        input_amax_bound=inputs.bound("amax_bound"),
        power_of_two=inputs.get("power_of_two", bool, False),
        fast_accum=inputs.get("fast_accum", bool, False),
    )
    return Storage(scheme, static)


def _block(arguments: Settings, strategies: list[str]) -> MatrixBlock:
    arguments.choice("type", ["float"])
    arguments.choice("num_bits", [8], 8)
    arguments.choice("symmetric", [True], True)
    size = arguments.values.get("group_size")
    match arguments.choice("strategy", strategies, "tensor" if size is None else "channel" if size == -1 else "group"):
        case "tensor":
            return TENSOR
        case "group":
            return 1, arguments.size("group_size")
        case "block":
            return arguments.block("block_structure")
    return ROW


@dataclass(frozen=True)
class Entry:
    """A layer to describe."""

    targets: tuple[str, ...]
    storage: Storage | None = None
    columns: int = 0
    conv1d: bool = False
    head: bool = False


def describe(entries: list[Entry], cache_strategy: str | None) -> dict[str, Any]:
    common, exact = _groups(map(_for_other_readers, entries)), _groups(entries)
    config = {"quant_method": "compressed-tensors", "format": _FORMATS[0], "quantization_status": "compressed"}
    own = {"version": _VERSION, "conv1d_weights": any(entry.conv1d for entry in entries), **exact}
    cache = {**_arguments(TENSOR, dynamic=False), "strategy": cache_strategy} if cache_strategy else None
    return {**config, **common, "kv_cache_scheme": cache, **({} if exact == common else {_EXACT: own})}


def _for_other_readers(entry: Entry) -> Entry:
    """compressed-tensors quantizes no Conv1D, and no input whose last group is partial."""
    if entry.storage is None or entry.conv1d:
        return Entry(entry.targets)
    weights, inputs = entry.storage.scheme.weight_block, entry.storage.scheme.input_block
    if inputs and entry.columns % (inputs[1] or 1):
        inputs = ROW
    return replace(entry, storage=replace(entry.storage, scheme=Scheme(weights, inputs)))


def _groups(entries: Iterable[Entry]) -> dict[str, Any]:
    grouped: dict[Storage | None, list[Entry]] = {}
    for entry in entries:
        grouped.setdefault(entry.storage, []).append(entry)
    ignored = _targets(grouped.pop(None, []))
    groups: dict[str, Any] = {}
    for storage, members in (grouped or {Storage(Scheme()): []}).items():  # The format needs a group.
        assert storage is not None
        heads = [member for member in members if member.head]  # vLLM's is no Linear.
        targets = _targets(members) if len(grouped) > 1 else ["Linear", *_targets(heads)]
        groups[f"group_{len(groups)}"] = {"targets": targets, **_group(storage)}
    return {"config_groups": groups, "ignore": ignored}


def _targets(entries: list[Entry]) -> list[str]:
    return list(dict.fromkeys(target for entry in entries for target in entry.targets))


def _group(storage: Storage) -> dict[str, Any]:
    scheme = storage.scheme
    group = {"weights": _arguments(scheme.weight_block, dynamic=False), "input_activations": None}
    if scheme.input_block is None:
        return group
    own = {"amax_bound": scheme.input_amax_bound, "power_of_two": scheme.power_of_two, "fast_accum": scheme.fast_accum}
    inputs = _arguments(scheme.input_block, dynamic=not storage.static)
    return {**group, "input_activations": inputs | {key: value for key, value in own.items() if value}}


def _arguments(block: MatrixBlock, dynamic: bool) -> dict[str, Any]:
    arguments = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": dynamic}
    if block == TENSOR:
        return {**arguments, "strategy": "tensor"}
    if block == ROW:
        return {**arguments, "strategy": "token" if dynamic else "channel"}
    if block[0] == 1:
        return {**arguments, "strategy": "group", "group_size": block[1]}
    return {**arguments, "strategy": "block", "block_structure": list(block)}
