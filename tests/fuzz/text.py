"""Coverage-guided fuzzing of IR text: `python -m tests.fuzz.text FOLDER -max_total_time=1200`. It needs atheris.

Each text gives an error that names one of its lines, or a graph that round-trips and goes through the passes.
"""

import random
import re
import sys
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["fp8ir"]):
    from fp8ir.backends import cuda
    from fp8ir.frontend.text import parse
    from fp8ir.ir import Fp8irError
    from fp8ir.passes import run_passes

SAMPLES = [
    re.sub(r"(?m)^ *//.*\n", "", path.read_text()) for path in sorted(Path(__file__).parents[1].rglob("*.fp8ir"))
]
TOKEN = re.compile(r'%?\w+|"[^"\n]*"|\s+|.', re.DOTALL)
ODD_NUMBERS = ("0", "-1", "1.5", "1e999", "-inf", "9" * 15, "9" * 308, "(m-5)", "(0-m)", "(m//n)", "(m%3)", "min(m,n)")


def kind_of(token):
    if token in (*ODD_NUMBERS, "m", "n", "all") or token[0].isdigit():
        return "number"
    return "value" if token[0] == "%" else "word" if token[0].isalpha() else None


WORDS = sorted({*ODD_NUMBERS, *(token for sample in SAMPLES for token in TOKEN.findall(sample))})
BY_KIND = {kind: [word for word in WORDS if kind_of(word) == kind] for kind in ("number", "value", "word")}


def mutate(data, size, seed):
    """Mostly whole tokens and lines, as changed bytes seldom get past the grammar."""
    rng = random.Random(seed)
    text = data.decode(errors="replace") if len(data) > 20 and rng.randrange(20) else rng.choice(SAMPLES)
    tokens = TOKEN.findall(text)
    places = [index for index, token in enumerate(tokens) if kind_of(token)]
    if not places or not rng.randrange(4):
        return atheris.Mutate(text.encode()[:size], size)
    old = tokens[at := rng.choice(places)]
    new = rng.choice(rng.choice([BY_KIND[kind_of(old)], [x for x in tokens if kind_of(x) == kind_of(old)]]))
    match rng.randrange(6):
        case 0 | 1:
            tokens[at] = new
        case 2 | 3:
            tokens = [new if token == old else token for token in tokens]
        case 4:
            tokens[at] += rng.choice([", ", "*", "+", "-", "//", "%"]) + new
        case _:
            tokens = [line + "\n" for line in text.splitlines()]
            tokens.insert(rng.randrange(len(tokens)), rng.choice(rng.choice(SAMPLES).splitlines(keepends=True)))
    return "".join(tokens).encode()[:size]


def check(data):
    text = data.decode(errors="replace")
    try:
        graph = parse(text, "fuzzed")
    except Fp8irError as error:
        assert error.location.file == "fuzzed" and 1 <= error.location.line <= len(text.splitlines()) + 1
        return
    assert str(parse(str(graph))) == str(graph)
    with suppress(Fp8irError):
        target = cuda.target(None)
        cuda.source(run_passes(graph, target), target)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check, custom_mutator=mutate)
    atheris.Fuzz()
