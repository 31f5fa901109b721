"""A mixture of experts on the grouped matmul, with no step that waits for the device."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fp8ir.models.kinds import projections
from fp8ir.models.products import as_rows, stored_product
from fp8ir.models.scheme import Scheme
from fp8ir.models.stored import StoredWeight, become, check_stored


class Fp8GroupedLinear(StoredWeight):
    """One projection of every expert: `weight` is [E, N, K]. The tensors are kept, not copied."""

    def __init__(self, weight: Tensor, weight_scale: Tensor, scheme: Scheme, input_scale: Tensor | None = None) -> None:
        super().__init__()
        check_stored(weight, 3, weight_scale, scheme, input_scale)
        self._hold(weight, weight_scale, scheme, input_scale)

    def forward(self, rows: Tensor, ends: Tensor, experts: Tensor) -> Tensor:
        """Rows sorted by expert, where each expert's rows end, and the expert of each."""
        static = self.input_scale
        if static is not None:
            static = static.reshape(()) if static.numel() == 1 else static.float().reshape(-1, 1)[experts]
        rows = as_rows(rows, self.codes.shape[2])
        return stored_product(rows, self.codes, self.weight_scale, self.scheme, static, None, ends)

    def extra_repr(self) -> str:
        return f"{tuple(self.codes.shape)}, {self.scheme}"


class RoutedExperts(nn.Module):
    """transformers' interface for experts. A module that takes this class keeps its attributes, such as `act_fn`."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    act_fn: Callable[[Tensor], Tensor]
    expert_count: int
    gating: Callable[[Any, Tensor], Tensor]
    """The original class's `_apply_gate`."""

    @classmethod
    def _take_over(cls, experts: nn.Module, count: int) -> Self:
        module = cast(Self, experts)
        if not isinstance(experts, RoutedExperts):
            module.gating = cast(Any, type(experts))._apply_gate
        module.expert_count = count
        become(module, cls)
        return module

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """An index past the last expert, which expert parallelism gives to other ranks' choices, adds nothing."""
        tokens, top_k, count = hidden_states.shape[0], top_k_index.shape[1], self.expert_count
        chosen, device = top_k_index.reshape(tokens * top_k), hidden_states.device
        experts, order = chosen.sort(stable=True)
        ends = (chosen <= torch.arange(count, device=device)[:, None]).sum(1, dtype=torch.int32)
        places = torch.zeros_like(order).scatter(0, order, torch.arange(tokens * top_k, device=device))
        # The clamps prove to the compiler that each index fits, so that it gathers inside its kernels.
        experts, places = experts.clamp(0, count - 1), places.clamp(0, tokens * top_k - 1)
        sources = ((order.double() + 0.5) / top_k).long().clamp(0, tokens - 1)  # order // top_k, which the IR lacks

        up, down = projections(self)
        hidden = self._biased(up, hidden_states[sources], ends, experts)
        hidden = self.gating(self, hidden) if self.has_gate else self.act_fn(hidden)
        results = self._biased(down, hidden, ends, experts)[places]
        weighted = results.view(tokens, top_k, results.shape[1]) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)

    def _biased(self, name: str, rows: Tensor, ends: Tensor, experts: Tensor) -> Tensor:
        product = self._project(name, rows, ends, experts)
        return product + getattr(self, f"{name}_bias")[experts].to(product.dtype) if self.has_bias else product

    def _project(self, name: str, rows: Tensor, ends: Tensor, experts: Tensor) -> Tensor:
        raise NotImplementedError


class Fp8Experts(RoutedExperts):
    """Each stack of weights is an `Fp8GroupedLinear` under the name that its parameter had."""

    @classmethod
    def adopt(cls, experts: nn.Module, up: Fp8GroupedLinear, down: Fp8GroupedLinear) -> Self:
        """Turn transformers' experts module into this one, in place."""
        module = cls._take_over(experts, len(up.codes))
        for name, projection in zip(projections(module), (up, down), strict=True):
            delattr(module, name)
            module.add_module(name, projection.train(module.training))
        return module

    def _project(self, name: str, rows: Tensor, ends: Tensor, experts: Tensor) -> Tensor:
        return getattr(self, name)(rows, ends, experts)  # type: ignore[no-any-return]
