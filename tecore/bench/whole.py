"""The speed of a whole model with random weights, against this machine's limits."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tecore
from tecore.api import dispatch
from tecore.bench import limits, load
from tecore.catalog.probes import probes
from tecore.models import ModelShape, read_model
from tecore.models.decoder import Decoder, decoder_specs
from tecore.runtime.progress import Progress
from tecore.targets.cpu import cpu_name

PROMPT_TOKENS, NEW_TOKENS = 128, 16
FORMS = None, "int8", "int4"
_LIMIT_SECONDS = 0.1
_ROUNDS = 4  # the first also warms up
_BYTES_A_WEIGHT = {None: 2, "int8": 1.2, "int8-grouped": 1.1, "int4": 0.7}  # roughly


def rough_bytes(model: ModelShape, quantize: str | None) -> int:
    is_wide = model.dtype == "float32" and not quantize
    return int(model.weights * _BYTES_A_WEIGHT[quantize] * (1 + is_wide))


def one_round(decoder: Decoder) -> tuple[float, float]:
    """Tokens a second: reading a prompt, and then decoding one sequence."""
    sequence, prompt = decoder.sequence(), [i % decoder.vocab_size for i in range(PROMPT_TOKENS)]
    seconds = []
    for tokens in prompt, *([token] for token in prompt[:NEW_TOKENS]):
        start = time.perf_counter()
        decoder.extend([sequence], [tokens])
        seconds.append(time.perf_counter() - start)
    return PROMPT_TOKENS / seconds[0], 1 / statistics.median(seconds[1:])


@dataclass(frozen=True)
class Speed:
    weights: str
    nbytes: int
    prefill: float  # all in tokens a second
    prefill_limit: float
    decode: float
    decode_limit: float


def _measure(source: str, dtype: str, quantize: str | None) -> Speed:
    """The limits are measured between the rounds, so that both see the same machine."""
    decoder = Decoder._random(source, quantize)
    network = decoder._network
    read = limits.reader(sum(int(each.nbytes * each.share) for each in network.multiplied()))
    # A prompt's tokens, but for its last, do not meet the head.
    weights = sum(each.size * each.share for each in network.multiplied(with_head=False))
    rounds, grouped = [], quantize not in (None, "int8")
    for _ in range(_ROUNDS):
        prefill, decode = one_round(decoder)
        peak = limits.peak("int8" if quantize else dtype, grouped, _LIMIT_SECONDS)
        most = peak / (2 * weights), 1 / limits.fastest(read, _LIMIT_SECONDS)
        rounds.append((prefill, most[0], decode, most[1]))
    return Speed(quantize or dtype, decoder.nbytes, *map(max, zip(*rounds, strict=True)))


def measure(source: str, forms: Sequence[str | None] = FORMS) -> dict[str, Any]:
    model, threads = read_model(source), tecore.get_num_threads()
    for form in forms:  # the probe of memory reads as much again
        load.require_memory(2 * rough_bytes(model, form), f"timing {model.name}")
    specs = [spec for form in forms for spec in decoder_specs(source, form)]
    with dispatch.compiling([*specs, *probes(model.dtype)]):
        pass  # so that no compiler runs beside the timing
    busy, speeds = load.busy_warning(threads), []
    with Progress("Timing", len(forms)) as progress:
        for form in forms:
            speeds.append(_measure(source, model.dtype, form))
            progress.advance()
    return {
        "model": model.name,
        "cpu": cpu_name(),
        "threads": threads,
        "busy": busy or load.busy_warning(threads),
        "results": [vars(each) for each in speeds],
    }


def table(run: dict[str, Any]) -> str:
    def cells(speed: float, limit: float) -> str:
        return f"{speed:13,.0f}  {'?' if run['busy'] else f'{speed / limit:.0%}':>8}"

    lines = [
        f"{each['weights']:12}  {each['nbytes'] / 1e6:6,.0f}  "
        f"{cells(each['prefill'], each['prefill_limit'])}  "
        f"{cells(each['decode'], each['decode_limit'])}"
        for each in run["results"]
    ]
    return "\n".join(
        [
            f"{run['model']} with random weights, on {run['cpu']}, {run['threads']} threads",
            "",
            f"{'weights':12}  {'MB':>6}  prefill tok/s  of limit   decode tok/s  of limit",
            *lines,
            "",
            run["busy"]
            or f"The prompt has {PROMPT_TOKENS} tokens. Its limit is this CPU's peak arithmetic; a "
            "decode's is reading\nthe weights once. `tecore bench` times each kernel.",
        ]
    )
