"""The ways in which checkpoints list layers. Each reader gives a test of a layer's name."""

import fnmatch
import math
from collections.abc import Callable

import regex  # type: ignore[import-untyped]

from fp8ir.models.checkpoints.settings import Settings

Matcher = Callable[[str], bool]

MATCH_SECONDS = 1
MOST_REPEATS = 10_000


def exact_or_regex(settings: Settings, key: str) -> Matcher:
    """Whole names, and after "re:" expressions that match from a name's start."""
    entries = set(settings.names(key))
    expressions = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]
    if not expressions:
        return entries.__contains__
    for expression in expressions:  # Compiling writes counted repeats out.
        if math.prod(float(count) or 1 for count in regex.findall(r"\{\s*([0-9]+)", expression)) > MOST_REPEATS:
            raise settings.refuse(key, f"expressions that repeat a part at most {MOST_REPEATS:,} times")
    try:
        compiled = [regex.compile(expression) for expression in expressions]
    except (regex.error, RecursionError) as error:
        raise settings.refuse(key, f"valid regular expressions ({error})") from None

    def matches(name: str) -> bool:
        try:
            return name in entries or any(each.match(name, timeout=MATCH_SECONDS) for each in compiled)
        except TimeoutError:
            raise settings.refuse(key, f"expressions that match a name within {MATCH_SECONDS} s") from None

    return matches


def parts_or_wildcards(settings: Settings, *keys: str) -> Matcher:
    """Runs of a name's dotted parts, so that "mlp.gate" is not "mlp.gate_proj", and shell wildcards."""
    entries = {entry for key in keys for entry in settings.names(key)}
    wildcards = [fnmatch.translate(entry) for entry in entries if "*" in entry]
    wildcard = regex.compile("|".join(wildcards) or "(?!)")

    def matches(name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return not entries.isdisjoint(runs) or wildcard.match(name) is not None

    return matches
