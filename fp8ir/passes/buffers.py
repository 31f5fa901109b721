"""Buffer planning: results that only kernels see share the slots of one workspace, and updates are stored in place."""

from collections import Counter
from dataclasses import replace

from fp8ir.ir import (
    Cast,
    Fusion,
    Graph,
    Map,
    Matmul,
    Node,
    Param,
    Reduce,
    Relayout,
    Reshape,
    Result,
    Scatter,
    Skeleton,
    Target,
    View,
    storage,
    walk,
    with_nodes,
)

Buffer = tuple[Node, int]  # a fusion, and the number of one of its results


def plan_buffers(graph: Graph, target: Target) -> Graph:
    last_reader, escaping = _lifetimes(graph)
    in_place = _updates_in_place(graph)
    capacities: list[int] = []
    free: list[int] = []
    released_by: dict[Node, list[int]] = {}
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if not _is_kernel(node):
            new[node] = node.with_operands(new)
            continue
        slots: list[int | None] = []
        for index, tensor in enumerate(node.types):
            if (node, index) in escaping:
                slots.append(None)
                continue
            slot = _take(free, capacities, target.sizes.estimate(tensor.span * tensor.dtype.itemsize))
            released_by.setdefault(last_reader.get((node, index), node), []).append(slot)
            slots.append(slot)
        free += released_by.pop(node, [])  # only now, so that a kernel never writes over what it reads
        new[node] = _overwriting(node.with_operands(new, buffers=tuple(slots)), in_place.get(node, {}))
    return with_nodes(graph, new)


def _is_kernel(node: Node | None) -> bool:
    return isinstance(node, Fusion) and node.skeleton is not Skeleton.LIBRARY


def _lifetimes(graph: Graph) -> tuple[dict[Buffer, Node], set[Buffer]]:
    """The last kernel to read each buffer, and the buffers that PyTorch or the caller gets to see."""
    last_reader: dict[Buffer, Node] = {}
    escaping: set[Buffer] = set()
    reads: list[tuple[Node | None, Node]] = [(None, result) for result in graph.results]
    reads += [(node, operand) for node in graph.nodes if not isinstance(node, View) for operand in node.operands]
    for reader, operand in reads:
        owner = storage(operand)[0]
        if isinstance(owner, Result) and reader is not None and _is_kernel(reader):
            last_reader[owner.source, owner.index] = reader
        elif isinstance(owner, Result):
            escaping.add((owner.source, owner.index))
    return last_reader, escaping


def _updates_in_place(graph: Graph) -> dict[Node, dict[int, Param]]:
    """For each kernel, the results that it can store straight into the arguments that they update."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    last_read = {
        storage(x)[0]: order[node] for node in graph.nodes if not isinstance(node, View) for x in node.operands
    }
    owners = Counter(storage(result)[0] for result in set(graph.results))
    found: dict[Node, dict[int, Param]] = {}
    for number, position in graph.updates:
        param, value = graph.params[position], graph.results[number]
        owner, offset = storage(value)
        if not isinstance(owner, Result) or not isinstance(kernel := owner.source, Fusion) or not _is_kernel(kernel):
            continue
        same_memory = value.type == param.type and offset == 0 and owner.type.numel == param.type.numel
        unseen = owners[owner] == 1 and not owners[param] and last_read.get(param, 0) <= order[kernel]
        if same_memory and unseen and _reads_only_its_own_element(kernel, param, owner.index):
            found.setdefault(kernel, {})[owner.index] = param
    return found


def _reads_only_its_own_element(kernel: Fusion, param: Param, result: int) -> bool:
    """Whether each element of the argument is read by no thread but the one that then overwrites it."""
    reading = {inner for x, inner in zip(kernel.inputs, kernel.body.params, strict=True) if storage(x)[0] is param}
    if not reading or isinstance(kernel.body.results[result], Scatter):  # that is made of a parameter's only use
        return True
    elementwise: set[Node] = set(reading)
    for node in kernel.body.nodes:
        reduces_own_row = isinstance(node, Reduce) and kernel.skeleton is Skeleton.ROWS
        if not reduces_own_row and not elementwise.isdisjoint(node.operands):
            if not isinstance(node, Map | Cast | Relayout | Reshape) or node.type.numel != param.type.numel:
                return False
            elementwise.add(node)
    written = [kernel.body.results[result], *(x for x in kernel.body.results if x in elementwise)]
    row_major = all(x.type.strides[-1:] in ((), (1,)) for x in (*written, *reading))
    # Matmuls that share a launch have blocks of their own.
    products = {frozenset(node for node in walk([x]) if isinstance(node, Matmul)) for x in written}
    return len(products) == 1 and row_major and all(inner.type == param.type for inner in reading)


def _overwriting(kernel: Node, params: dict[int, Param]) -> Node:
    """An argument that the kernel does not read becomes an input too, so that it has the address."""
    assert isinstance(kernel, Fusion)
    if not params:
        return kernel
    added = [param for param in params.values() if param not in kernel.inputs]
    inputs = (*kernel.inputs, *added)
    body = replace(kernel.body, params=(*kernel.body.params, *(Param(param.name, param.type) for param in added)))
    pairs = tuple((result, inputs.index(param)) for result, param in params.items())
    return kernel.replace(inputs=inputs, body=body, overwrites=pairs)


def _take(free: list[int], capacities: list[int], size: int) -> int:
    """The free slot closest to this size, grown if it must be, or else a new slot."""
    if not free:
        capacities.append(size)
        return len(capacities) - 1
    slot = min(free, key=lambda slot: abs(capacities[slot] - size))
    free.remove(slot)
    capacities[slot] = max(capacities[slot], size)
    return slot
