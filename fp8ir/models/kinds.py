"""Which modules have an FP8 form. They are told by their methods, so transformers need not be installed."""

from torch import nn

_LINEAR_FORWARDS = {
    "torch.nn.modules.linear.Linear.forward",
    "transformers.models.falcon.modeling_falcon.FalconLinear.forward",
    "fp8ir.models.training.Fp8TrainingLinear.forward",
}
_CONV1D_FORWARDS = {"transformers.pytorch_utils.Conv1D.forward", "fp8ir.models.training.Fp8TrainingConv1D.forward"}
_EXPERTS_ATTRIBUTES = {"has_gate", "has_bias", "is_transposed"}


def is_linear(module: nn.Module) -> bool:
    """A weight [N, K]. A subclass with a forward of its own, or a computed weight, may mean anything."""
    return _forward_name(module) in _LINEAR_FORWARDS and _owns(module, "weight", 2)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return _forward_name(module) in _CONV1D_FORWARDS and _owns(module, "weight", 2)


def is_experts(module: nn.Module) -> bool:
    """A module of transformers' common interface for experts, with its weights in two stacks."""
    return vars(module).keys() >= _EXPERTS_ATTRIBUTES and all(_owns(module, name, 3) for name in projections(module))


def is_pretrained(module: nn.Module) -> bool:
    """A model of transformers. One may hold others."""
    return any(kind.__module__ == "transformers.modeling_utils" for kind in type(module).__mro__)


def projections(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """The parameters that conversion would quantize."""
    if is_experts(module):
        return projections(module)
    return ("weight",) if is_linear(module) or is_conv1d(module) else ()


def has_k_first(module: nn.Module) -> bool:
    return bool(module.is_transposed) if is_experts(module) else is_conv1d(module)


def _forward_name(module: nn.Module) -> str:
    forward = vars(module).get("_old_forward", module.forward)  # accelerate wraps it
    return f"{getattr(forward, '__module__', '')}.{getattr(forward, '__qualname__', '')}"


def _owns(module: nn.Module, name: str, rank: int) -> bool:
    weight = module._parameters.get(name)
    if weight is None or nn.parameter.is_lazy(weight):
        return False
    return weight.dim() == rank and weight.is_floating_point() and weight.dtype.itemsize > 1
