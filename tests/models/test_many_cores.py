"""A step is shared evenly among more threads than this machine has."""

import json
import sys
from pathlib import Path

import pytest
from processes import run

# That a decoded token meets, from the models' published sizes.
WEIGHTS = {"llama-3-8b": 7.50e9, "qwen3-30b-a3b": 3.04e9}


def test_the_busiest_thread_is_near_the_mean_and_reads_its_own_node():
    printed = run([sys.executable, str(Path(__file__).with_name("step_shares.py"))]).stdout
    results = [json.loads(line) for line in printed.splitlines()]
    assert len(results) == 2 * 2 * 3 * 3  # models, formats, kinds of step, counts of threads
    for result in results:
        assert result["busiest"] <= 1.15, result
        model, _, step, _ = result["case"].split()
        assert step == "prefill" or result["local"] >= 0.95, result
        if step == "decode":  # so the trace has missed no matrix
            assert result["work"] == pytest.approx(13 * WEIGHTS[model], rel=0.05), result
