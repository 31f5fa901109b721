"""Each format's quantization config, read into rules."""

from collections.abc import Callable

from fp8ir.models.checkpoints import compressed
from fp8ir.models.checkpoints.folder import MODELOPT_CONFIG
from fp8ir.models.checkpoints.patterns import parts_or_wildcards
from fp8ir.models.checkpoints.rules import Rules, Storage, everything
from fp8ir.models.checkpoints.settings import Settings, fault
from fp8ir.models.scheme import ROW, TENSOR, Scheme


def read_rules(config: Settings) -> Rules:
    holders = [config, config.child("text_config")] if config.has("text_config") else [config]
    for holder in holders:
        for key in ("quantization_config", "compression_config"):
            if holder.has(key):
                settings = holder.child(key)
                unnamed = "modelopt" if settings.has("quant_algo") else None
                return _READERS[settings.choice("quant_method", _READERS, unnamed)](settings)
    if (beside := config.file.with_name(MODELOPT_CONFIG)).exists():
        return _modelopt(Settings.read(beside).child("quantization"))
    way_out = "Load a 16-bit model with transformers, and convert it with fp8ir.quantize_model."
    raise fault(config.file, f"quantization_config is missing, so this is no FP8 checkpoint. {way_out}")


def _fp8(settings: Settings) -> Rules:
    """DeepSeek's and Qwen's. Without a block size, each weight has one scale."""
    settings.choice("fmt", ["e4m3"], "e4m3")
    static = settings.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    block = settings.block("weight_block_size") if settings.has("weight_block_size") else TENSOR
    power_of_two = settings.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
    scheme = Scheme(block, TENSOR) if static else Scheme(block, (1, block[1]), power_of_two=power_of_two)
    ignored = parts_or_wildcards(settings, "modules_to_not_convert", "ignored_layers")
    return Rules(ignored, [(everything, Storage(scheme, static))])


def _fbgemm(settings: Settings) -> Rules:
    scheme = Scheme(ROW, ROW, input_amax_bound=settings.bound("activation_scale_ub", 1200.0))
    return Rules(parts_or_wildcards(settings, "modules_to_not_convert"), [(everything, Storage(scheme))])


def _modelopt(settings: Settings) -> Rules:
    ignored = parts_or_wildcards(settings, "exclude_modules", "ignore")
    if settings.values.get("quant_algo") != "MIXED_PRECISION":
        return Rules(ignored, [(everything, _modelopt_storage(settings))])
    layers = settings.child("quantized_layers")
    names: dict[Storage, set[str]] = {}
    for name in layers.values:
        names.setdefault(_modelopt_storage(layers.child(name)), set()).add(name)
    return Rules(ignored, [(group.__contains__, storage) for storage, group in names.items()])


def _modelopt_storage(settings: Settings) -> Storage:
    match settings.choice("quant_algo", ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"]):
        case "FP8":
            return Storage(Scheme(TENSOR, TENSOR), static=True)
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return Storage(Scheme(ROW, ROW))
    size = settings.size("group_size", 128)
    return Storage(Scheme((size, size), None))


_READERS: dict[str, Callable[[Settings], Rules]] = {
    "fp8": _fp8,
    "compressed-tensors": compressed.read_rules,
    "modelopt": _modelopt,
    "fbgemm_fp8": _fbgemm,
}
