"""What each of two processes checks: python -m tests.models.ranks RANK RENDEZVOUS_FILE"""

import copy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8ir
from fp8ir.dynamo import Backend
from fp8ir.models.scheme import RECIPES
from tests.models import tiny


def mlp(recipe, **options):
    """Each rank's half of the hidden width starts or ends inside a block."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(72, 320), nn.GELU(), nn.Linear(320, 72))
    return fp8ir.quantize_model(model, recipe, progress=False, **options) if recipe else model


def split(model, mesh):
    """gloo cannot scatter FP8, so each rank cuts its own shards."""
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(copy.deepcopy(model), mesh, plan, src_data_rank=None)


def gradients(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    y.square().sum().backward()
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    return [y, x.grad, *(grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads)]


def agreement(model, reference, x):
    return min(tiny.snr(*pair) for pair in zip(gradients(model, x), gradients(reference, x), strict=True))


def tensor_parallel(mesh):
    for recipe in RECIPES:
        # Each rank scales its own part of the hidden activations, so only weight-only layers round as one rank does.
        for options, least in ({"weight_only": True}, 100), ({}, 24), ({"training": True}, 20):
            reference = mlp(recipe, **options)
            model = split(reference, mesh)
            assert model[0].weight.to_local().shape == (160, 72) and model[2].weight.to_local().shape == (72, 160)
            assert torch.equal(model[2].weight.full_tensor(), reference[2].weight)
            assert agreement(model, reference, torch.randn(2, 9, 72)) > least, (recipe, options)


def compiled(mesh):
    model, x, backend = split(mlp("blockwise"), mesh), torch.randn(9, 72), Backend()
    with torch.no_grad():
        assert tiny.snr(torch.compile(model, backend=backend, fullgraph=True)(x), model(x)) > 60
    assert sum(node.mnemonic == "matmul" for graph in backend.traces for node in graph.nodes) == 2
    for shard in split, lambda model, mesh: fully_shard(model, mesh=mesh):
        model, reference = (shard(mlp("rowwise", training=True), mesh) for _ in range(2))
        assert agreement(torch.compile(model, backend=(backend := Backend())), reference, x) > 60
        assert sum(node.mnemonic == "matmul" for graph in backend.traces for node in graph.nodes) >= 6


def sharded_data_parallel(mesh):
    for recipe in RECIPES:
        for options in {}, {"training": True}:
            for dtype in None, torch.bfloat16:
                model, reference = mlp(recipe, **options), mlp(recipe, **options).to(dtype)
                for module in model[0], model:
                    fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
                assert model[0].weight.to_local().shape == (160, 72)
                assert agreement(model, reference, torch.randn(9, 72).to(dtype)) > 100, (recipe, options, dtype)


def whole_models(mesh):
    for name in "t5", "qwen3_moe":
        torch.manual_seed(0)
        model = fp8ir.quantize_model(tiny.model(name), progress=False)
        expected = tiny.logits(model)
        assert torch.equal(tiny.logits(fully_shard(model, mesh=mesh)), expected)
    model = fp8ir.quantize_model(tiny.model("llama"), progress=False)
    expected = tiny.logits(model)
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    parallelize_module(model.model.layers[0], mesh, plan, src_data_rank=None)
    assert tiny.snr(tiny.logits(model), expected) > 28
    model = fp8ir.quantize_model(tiny.model("t5"), progress=False)  # which reads `wo.weight`
    expected, plan = tiny.logits(model), {"wi": ColwiseParallel(), "wo": RowwiseParallel()}
    parallelize_module(model.encoder.block[0].layer[1].DenseReluDense, mesh, plan, src_data_rank=None)
    assert tiny.snr(tiny.logits(model), expected) > 28


def converted_after_sharding(mesh):
    for recipe in RECIPES:
        for options in {}, {"training": True}:
            model = fp8ir.quantize_model(split(mlp(None), mesh), recipe, progress=False, **options)
            assert agreement(model, split(mlp(recipe, **options), mesh), torch.randn(9, 72)) > 100
    with pytest.raises(fp8ir.Fp8irError, match="then call fully_shard"):
        fp8ir.quantize_model(fully_shard(mlp(None), mesh=mesh))


CHECKS = (tensor_parallel, compiled, sharded_data_parallel, whole_models, converted_after_sharding)

if __name__ == "__main__":
    rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    pair = init_device_mesh("cpu", (2,))
    for check in CHECKS:
        check(pair)
        print(check.__name__, flush=True)
    dist.destroy_process_group()
