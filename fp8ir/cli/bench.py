"""`fp8ir bench`: check a program, then time its kernels, and the whole call beside its peers."""

import json
from typing import Annotated

import typer

from fp8ir.cli.options import (
    BackendOption,
    DeviceOption,
    InputOption,
    InputsOption,
    JsonOption,
    SeedOption,
    SizeOption,
    StrictOption,
    TargetArgument,
)
from fp8ir.cli.output import progress
from fp8ir.cli.targets import read_call
from fp8ir.ir import Fp8irError

LEAST_SNR = 40.0
_FUNCTION_PEERS, _GRAPH_PEERS = ("eager", "inductor", "autotune", "torch"), ("torch",)


def bench(
    target: TargetArgument,
    input_types: InputOption = None,
    inputs: InputsOption = None,
    backend: BackendOption = "auto",
    device: DeviceOption = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Peers: eager and inductor (the default), autotune, torch, or none."),
    ] = None,
    validate: Annotated[bool, typer.Option(help="Compare the results with eager's, or the interpreter's.")] = True,
    least_snr: Annotated[float, typer.Option(metavar="DB", help="The least agreement that is valid.")] = LEAST_SNR,
    warmup: Annotated[int, typer.Option(min=1, max=10**6, help="Untimed calls on each copy of the inputs.")] = 2,
    repeat: Annotated[int, typer.Option(min=1, max=10**6, help="Timings, of which the median is shown.")] = 9,
    as_json: JsonOption = False,
    size: SizeOption = None,
    seed: SeedOption = 0,
    strict: StrictOption = False,
) -> None:
    """Check a program, and time each kernel and the whole call beside eager PyTorch and Inductor."""
    call = read_call(target, input_types, inputs, size)
    peers = _peers(against, is_graph=call.graph is not None)

    import torch

    import fp8ir
    from fp8ir.cli import python, tensors
    from fp8ir.cli.timings import Timings
    from fp8ir.ir.cost import Cost
    from fp8ir.measure.contest import PEERS, Contest

    where = tensors.choose_device(device)
    gpu = torch.cuda.get_device_name(where) if where.type == "cuda" else None
    with (
        progress(2 + len(peers)) as begin,
        torch.cuda.device(where if gpu else -1),
        python.loaded(call, where, seed) as (program, args),
    ):
        begin("reference")
        fast = fp8ir.compile(program, backend=backend, strict=strict)
        contest = Contest(program, args, where, validate=validate, warmup=warmup, repeats=repeat)
        begin("fp8ir")
        ours = contest.measure(fast, capturable=backend not in ("numpy", "emulator", "mlir"))
        cost, held = Cost(contest.bytes, contest.flops(fast)), bool(contest.held)
        timings = Timings(gpu, cost, held, contest.kernels(fast), {"fp8ir": ours}, {})
        for peer in peers:
            begin(peer)
            try:
                timings.calls[peer] = contest.measure(PEERS[peer](program))
            except Exception as error:  # a peer's failure is a result
                timings.failures[peer] = f"{type(error).__name__}: {error}"
    if as_json:
        print(json.dumps(timings.as_json(), indent=1))
    else:
        timings.show()
    if ours.snr is not None and not ours.snr >= least_snr:
        raise Fp8irError(
            f"{target}: fp8ir agrees with {'the interpreter' if call.graph else 'eager'} to {ours.snr:.1f} dB, which "
            f"is below {least_snr:g}. If the program is that sensitive to the order of a sum, lower --least-snr."
        )


def _peers(against: str | None, is_graph: bool) -> list[str]:
    known = _GRAPH_PEERS if is_graph else _FUNCTION_PEERS
    if against is None:
        return list(known[:2])
    names = [name for written in against.split(",") if (name := written.strip()) not in ("", "none")]
    for name in names:
        if name not in known:
            kind = "a graph" if is_graph else "a function"
            raise Fp8irError(f"--against: {kind} has no peer {name!r}. Choose from {', '.join(known)}, or none.")
    return list(dict.fromkeys(names))
