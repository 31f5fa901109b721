"""What `layer.weight` gives once a layer is in FP8.

Models and libraries read it: T5 casts to its dtype, `nn.MultiheadAttention` multiplies by it, and adapters copy its
type. Given codes, such code would be silently wrong.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8ir.ir import Fp8irError

_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("device", "dtype", "is_cuda", "is_meta", "ndim", "shape")),
    *(Tensor.requires_grad.__get__, Tensor.dim, Tensor.numel, Tensor.size, Tensor.__len__),  # type: ignore[attr-defined]
}
_in_use = WeakValueDictionary[Hashable, "WeightValues"]()


class WeightValues(Tensor):
    """Computed at each use, so that asking for its shape or dtype costs nothing. It and its views are read-only."""

    _compute: Callable[[], Tensor]

    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "WeightValues":
        values = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        values._compute = compute
        return values

    @classmethod
    def shared(cls, key: Hashable, *arguments: Any) -> "WeightValues":
        """One object for each key, as long as anything holds it, so that `is` still tells tied weights."""
        return _in_use.setdefault(key, cls(*arguments))

    def __getattr__(self, name: str) -> Any:
        """A sharded weight's values are a DTensor, which has more members."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._compute(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        given = (each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        with torch.inference_mode(False):  # or no version would count the writes
            computed = {id(each): each._compute().detach() for each in given}
        before = list(map(_state, computed.values()))
        args, kwargs = tree_map_only(cls, lambda each: computed[id(each)], (args, kwargs or {}))
        result = func(*args, **kwargs)
        if list(map(_state, computed.values())) != before:
            refuse_change()
        return tree_map_only(Tensor, partial(_read_only_if_view, list(computed.values())), result)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, and where `__torch_function__` is switched off."""
        return cls.__torch_function__(func, types, args, kwargs)


def refuse_change() -> NoReturn:
    raise Fp8irError(
        "an FP8 layer's weight cannot be changed or replaced. Do that before quantize_model, leave the layer out with "
        "its filter, or pass training=True."
    )


def _state(values: Tensor) -> Hashable:
    return values._version, values.requires_grad, values.untyped_storage()._cdata


def _read_only_if_view(bases: list[Tensor], result: Tensor) -> Tensor:
    if not any(torch._C._is_alias_of(result, base) for base in bases):  # type: ignore[attr-defined]
        return result
    return WeightValues(lambda: result, result.shape, result.dtype, result.device)
