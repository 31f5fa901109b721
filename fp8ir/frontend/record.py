"""Run a function on fake tensors and write down its ATen calls.

Nodes are built afterwards, because only then is it known which symbolic sizes are equal and which are fixed.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8ir.frontend import decompose
from fp8ir.frontend.callers import (
    in_checkpoint,
    in_custom_function,
    is_autograd_on,
    is_read_by_user,
    reads_needs_input_grad,
)
from fp8ir.frontend.derivatives import attention
from fp8ir.frontend.errors import Refused, Untraceable, user_location
from fp8ir.frontend.sizes import TokenSizes, symbols_of
from fp8ir.frontend.tensors import CODE_DTYPES, PLAIN_TENSORS, brief
from fp8ir.ir import Fp8irError, Location

aten = torch.ops.aten
TRACING = ContextVar("tracing", default=False)

_READS_VALUES = frozenset(
    {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__complex__", "__contains__"}
    | {"data_ptr", "untyped_storage", "storage_offset", "__dlpack__", "__repr__", "__format__", "__set__", "backward"}
)
_MAY_MIX_DEVICES = (aten.copy_, aten.index, aten.index_put)
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
_NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException, NotImplementedError)
_REFUSALS = (RuntimeError, IndexError, ValueError, AssertionError)


@dataclass(frozen=True, eq=False)
class Value:
    """What eager PyTorch would know of a tensor. Tensors that share memory have the same `storage`."""

    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    device: torch.device
    storage: int


class Step(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Value, ...]
    location: Location | None


class Input(NamedTuple):
    """A tensor that no step made. A literal comes from Python data inside the function, as in `torch.tensor([1])`."""

    tensor: torch.Tensor
    value: Value
    is_literal: bool = False


class Recorder(TorchDispatchMode):
    def __init__(self, sizes: TokenSizes) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes = sizes
        self.inputs: list[Input] = []
        self.steps: list[Step] = []
        self.used_grad_mode = False
        self.draws_in_checkpoint = self.saw_requires_grad = False
        self.last_operands: list[torch.Tensor] = []
        self.fp8_symbols: set[Any] = set()
        self._fake_mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)
        self._known: dict[int, tuple[FakeTensor, Value]] = {}
        self._began_in_grad_mode = torch.is_grad_enabled()
        self._refusal: Fp8irError | None = None

    def add_input(self, tensor: torch.Tensor, position: int = -1, is_literal: bool = False) -> FakeTensor:
        if type(tensor) not in PLAIN_TENSORS or tensor.layout != torch.strided or tensor.is_neg():
            self.give_up(f"a {type(tensor).__name__} of layout {tensor.layout} is not a plain tensor. Pass one.")
        with torch._C.DisableTorchFunction():
            fake = self._empty(*self.sizes.shape_and_strides(position, tensor), tensor.dtype, tensor.device)
            self.inputs.append(Input(tensor, self._remember(fake), is_literal))
            fake.requires_grad = tensor.requires_grad and position >= 0
        return fake

    def fake_of(self, tensor: torch.Tensor) -> FakeTensor:
        """A real tensor that the function reaches by itself, such as a weight, becomes an input."""
        if id(tensor) not in self._known:
            self._known[id(tensor)] = self._known[id(self.add_input(tensor))]
        return self._known[id(tensor)][0]

    def value_of(self, tensor: torch.Tensor) -> Value:
        return self._known[id(self.fake_of(tensor))][1]

    def is_input(self, tensor: torch.Tensor) -> bool:
        return any(entry.value is self.value_of(tensor) for entry in self.inputs)

    def rebind(self, fake: FakeTensor, view: torch.Tensor) -> None:
        self._known[id(fake)] = fake, self.value_of(view)

    def give_up(self, message: str, kind: type[Fp8irError] = Untraceable) -> NoReturn:
        self._refusal = kind(message, user_location())
        raise self._refusal

    def run(self, function: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            stack.callback(TRACING.reset, TRACING.set(True))
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # it would keep fake casts of real weights
            stack.enter_context(_quiet(fake_tensor.log))
            # Below autograd, an op such as rms_norm arrives whole.
            stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
            for mode in self._fake_mode, self, _PythonCalls(self):
                stack.enter_context(mode)
            result = function()
        if self._refusal:  # the function caught it
            raise self._refusal
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim" or op.namespace == "profiler":
            return op(*args, **(kwargs or {}))
        if op is aten.lift_fresh.default:
            return self._literal(args[0])
        with torch._C.DisableTorchFunction():
            args, kwargs = tree_map_only(torch.Tensor, self.fake_of, (args, kwargs or {}))
            self.last_operands = _tensors((args, kwargs))
            self._note_autograd(op)
            with self:
                result = decompose.simplify(self, op, args, kwargs)
            return self.record(op, args, kwargs) if result is NotImplemented else result

    def _note_autograd(self, op: Any) -> None:
        in_function = self._began_in_grad_mode and in_custom_function()
        self.used_grad_mode |= torch.is_grad_enabled() or in_function
        self.saw_requires_grad |= in_function  # as ctx.needs_input_grad
        if in_function and in_checkpoint("CheckpointFunction.forward"):
            self.give_up("a reentrant checkpoint runs its own backward pass. Pass use_reentrant=False.")
        if in_function and not is_autograd_on() and reads_needs_input_grad() and self._may_be_tracked():
            self.give_up("a Function's forward reads ctx.needs_input_grad. Read it in backward only.")
        if torch.Tag.nondeterministic_seeded in op.tags and self.used_grad_mode:
            self.draws_in_checkpoint |= in_checkpoint("checkpoint")

    def check_attribute(self, name: str, tensor: torch.Tensor) -> None:
        """Of those that autograd keeps, a trace knows only whether an input requires gradients."""
        if name == "grad" and not is_autograd_on():
            self.give_up("a tensor's .grad changes from call to call. Pass the gradient as an argument.")
        if name in ("requires_grad", "grad_fn", "is_leaf") and not is_autograd_on() and is_read_by_user():
            self.saw_requires_grad = True
            with torch._C.DisableTorchFunction():
                is_known = name == "requires_grad" and (self.is_input(tensor) or not self._began_in_grad_mode)
            if self._may_be_tracked() and not is_known:
                self.give_up(f"a computed tensor's .{name} is autograd's to know. Ask an argument's requires_grad.")

    def _may_be_tracked(self) -> bool:
        with torch._C.DisableTorchFunction():
            return any(entry.tensor.requires_grad for entry in self.inputs)

    def record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = _tensors((args, kwargs))
        self._check_devices(op, operands)
        arg_values, kwarg_values = tree_map_only(torch.Tensor, self.value_of, (args, kwargs))
        result = self.infer(op, args, kwargs)
        results = tuple(map(self._remember, _tensors(result)))
        if any(not isinstance(leaf, torch.Tensor | None) for leaf in tree_leaves(result)):
            if results or not decompose.asks_for_metadata(op):
                self.give_up(f"{op} gives a Python value. Keep it in a tensor, or move it out of the function.")
        else:
            self.steps.append(Step(op, arg_values, kwarg_values, results, user_location()))
        return result

    def infer(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The op's fake results, or the reason that it has none."""
        try:
            with self.sizes.assuming_many(), enable_python_dispatcher():  # many C++ shape rules take no symbols
                return decompose.OWN_SHAPES.get(op, op)(*args, **kwargs)
        except _NEEDS_VALUES:
            self.give_up(f"what {op} gives depends on a tensor's values. Use torch.where or a mask instead.")
        except _NO_FAKE_KERNEL:
            self.give_up(f"{op} has no fake kernel to give its shapes. Register one with torch.library.register_fake.")
        except Fp8irError as error:
            raise type(error)(error.message, user_location()) from None
        except (*_REFUSALS, TypeError) as error:
            if "no fake impl" in str(error):
                self.give_up(f"{op} has no fake kernel. Register one with torch.library.register_fake.")
            given = ", ".join(map(brief, _tensors((args, kwargs))))
            raise _refused(f"{op.overloadpacket.__name__} of ({given})", error) from None

    def _check_devices(self, op: Any, operands: Sequence[torch.Tensor]) -> None:
        placed = {t.device: t for t in operands if t.dim() or t.device.type != "cpu"}
        if len(placed) > 1 and op.overloadpacket not in _MAY_MIX_DEVICES:
            where = " and ".join(f"{brief(tensor)} is on {device}" for device, tensor in placed.items())
            raise Fp8irError(f"{op.overloadpacket.__name__}: {where}. Move them to one device.", user_location())

    def _literal(self, tensor: torch.Tensor) -> Any:
        if not tensor.numel():
            return self.record(aten.zeros.default, ([*tensor.shape],), {"dtype": tensor.dtype, "device": tensor.device})
        if tensor.dim() or tensor.is_meta:
            return self.add_input(tensor, is_literal=True)
        with fake_tensor.unset_fake_temporarily():
            number = tensor.item()
        return self.record(aten.scalar_tensor.default, (number,), {"dtype": tensor.dtype, "device": tensor.device})

    def _empty(self, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> FakeTensor:
        with torch.utils._python_dispatch._disable_current_modes(), self._fake_mode, self.sizes.assuming_many():
            fake = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        assert isinstance(fake, FakeTensor)
        return fake

    def _remember(self, fake: Any) -> Value:
        value = Value(fake.dtype, tuple(fake.shape), fake.stride(), fake.device, fake.untyped_storage()._cdata)
        if fake.dtype in CODE_DTYPES:
            self.fp8_symbols |= symbols_of(fake.shape)
        return self._known.setdefault(id(fake), (fake, value))[1]  # an op may give back its operand


class _PythonCalls(TorchFunctionMode):
    """Catches what never reaches the dispatcher: Python reading a tensor's values, or only a weight's shape."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__bool__":
            message = "Python control flow cannot depend on a tensor's values. Use torch.where, or branch outside."
            self._recorder.give_up(message, Fp8irError)
        if name in _READS_VALUES:
            self._recorder.give_up(f"Tensor.{name} needs a real tensor. Move it out of the compiled function.")
        for tensor in args:
            if isinstance(tensor, torch.Tensor):
                self._recorder.fake_of(tensor)
        if name == "__get__":
            self._recorder.check_attribute(getattr(function.__self__, "__name__", ""), args[0])
        if function is scaled_dot_product_attention:
            function = attention
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None and not _tensors(args):
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])  # only there are values kept
        try:
            # With one token, a transposed tensor is contiguous already. Copying it anyway gives the same values.
            with self._recorder.sizes.assuming_many() if name == "contiguous" else nullcontext():
                return function(*args, **kwargs)
        except _REFUSALS as error:
            raise _refused(name, error) from None


def _refused(what: str, error: Exception) -> Refused:
    cause = str(error).strip().partition("\n")[0].rstrip(".!")
    return Refused(f"{what}: {cause}. Change the shapes or dtypes so that PyTorch accepts them.", user_location())


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@contextmanager
def _quiet(logger: logging.Logger) -> Iterator[None]:
    """Fake tensors log a traceback for each op that refuses its operands."""
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before
