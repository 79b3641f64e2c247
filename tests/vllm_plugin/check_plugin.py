"""The plugin under real vLLM servers. Run by `make test-vllm`; a plain pytest skips this name."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from engines import (
    SETTINGS,
    greedy_in_transformers,
    save_tiny_4_bit,
    save_tiny_latent,
    save_tiny_mixture,
    save_tiny_w8a8,
    serve,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    topics["execmodel"][:1500],  # several blocks, and several chunks of prefill
    topics["execmodel"][:1200],  # shares blocks with the one before
]
SMALL = "--max-model-len=1024", "--max-num-batched-tokens=256", "--max-num-seqs=8"
# Logits of 16 to 32 are multiples of 0.125 in bf16, and each engine rounds on its own.
NEAR_TIE = 0.26


def assert_same_but_for_near_ties(found, wanted):
    agreed = 0
    for ours, theirs in zip(found, wanted, strict=True):
        for (token, likeliest), (reference, expected) in zip(ours, theirs, strict=True):
            assert likeliest[token] == pytest.approx(expected[reference], abs=NEAR_TIE)
            if token != reference:
                assert expected[reference] - expected[token] < NEAR_TIE
                break  # the texts differ from here on
            agreed += 1
    print(f"{agreed} of {sum(map(len, wanted))} tokens agreed")
    assert agreed >= sum(map(len, wanted)) / 4


def kernel_calls(calls, op):
    return sum(count for name, count in calls.items() if f"{op}_bfloat16" in name)


@pytest.fixture(scope="module")
def plain_text(tmp_path_factory):
    log = tmp_path_factory.mktemp("plain") / "log"
    with serve(MODEL, log, *SMALL, "--enforce-eager", plugin=False) as server:
        (calls,) = server.calls_during(lambda: server.greedy(["Hello"], 1))
        assert calls and not kernel_calls(calls, "")
        assert "tecore swapped" not in log.read_text()
        return server.greedy(PROMPTS, 16)


def test_smollm2_gives_the_same_text_on_tecores_kernels(plain_text, tmp_path):
    """With vLLM's defaults: torch.compile, and the model in a worker process."""
    with serve(MODEL, tmp_path / "log", *SMALL, plugin=True) as server:
        assert "tecore swapped 242 modules and left 0" in server.log.read_text()
        assert_same_but_for_near_ties(server.greedy(PROMPTS, 16), plain_text)
        (calls,) = server.calls_during(lambda: server.greedy(["Hello"], 3))
    layers, steps = 30, 3
    assert kernel_calls(calls, "attention") == kernel_calls(calls, "cache_write") == layers * steps
    assert kernel_calls(calls, "attention_plan") == steps
    assert kernel_calls(calls, "rms_norm") == (2 * layers + 1) * steps
    assert kernel_calls(calls, "linear") == (4 * layers + 1) * steps


def test_w8a8_with_a_window_and_biases_on_two_tensor_parallel_workers(tmp_path):
    model, floats = save_tiny_w8a8(tmp_path, MODEL)
    first, *_, last = 2 * sorted(os.sched_getaffinity(0))
    arguments = *SMALL, "--enforce-eager", "--tensor-parallel-size=2"
    variables = {"VLLM_CPU_OMP_THREADS_BIND": f"{first}|{last}"}
    with serve(model, tmp_path / "log", *arguments, plugin=True, **variables) as server:
        found = server.greedy(PROMPTS, 8)
        workers = server.calls_during(lambda: server.greedy(["Hello"], 1))
    assert [kernel_calls(calls, "quant_linear") for calls in workers] == [6, 6]
    # Without VNNI vLLM's own int8 sums saturate, so the reference is the model before quantising.
    assert_same_but_for_near_ties(found, greedy_in_transformers(floats, MODEL, PROMPTS, 8))


@pytest.mark.parametrize(
    ("form", "workers"),
    [("compressed-tensors", 1), ("compressed-tensors", 2), ("awq", 2), ("gptq", 1)],
)
def test_a_4_bit_model(form, workers, tmp_path):
    model, floats = save_tiny_4_bit(tmp_path, MODEL, form)
    first, *_, last = 2 * sorted(os.sched_getaffinity(0))
    arguments = *SMALL, "--enforce-eager", f"--tensor-parallel-size={workers}"
    variables = {"VLLM_CPU_OMP_THREADS_BIND": f"{first}|{last}"} if workers == 2 else {}
    variables["VLLM_CPU_ATTN_SPLIT_KV"] = str(workers - 1)
    with serve(model, tmp_path / "log", *arguments, plugin=True, **variables) as server:
        assert " and left 0" in server.log.read_text()
        found = server.greedy(PROMPTS, 8)
        counts = server.calls_during(lambda: server.greedy(["Hello"], 1))
    for op, calls in ("grouped_linear", 8), ("gemma_rms_norm", 9), ("gelu_tanh_and_mul", 2):
        assert [kernel_calls(each, op) for each in counts] == [calls] * workers
    assert_same_but_for_near_ties(found, greedy_in_transformers(floats, MODEL, PROMPTS, 8))


def test_a_mixture_of_experts_with_an_fp8_cache(tmp_path):
    model, floats = save_tiny_mixture(tmp_path, MODEL)
    arguments = *SMALL, "--enforce-eager", "--kv-cache-dtype=fp8"
    with serve(model, tmp_path / "log", *arguments, plugin=True) as server:
        assert " and left 0" in server.log.read_text()
        found = server.greedy(PROMPTS, 8)
        (calls,) = server.calls_during(lambda: server.greedy(["Hello"], 1))
    assert kernel_calls(calls, "combine_experts") == 2
    assert sum(count for name, count in calls.items() if re.match("attention_b.*e4m3", name)) == 2
    assert_same_but_for_near_ties(found, greedy_in_transformers(floats, MODEL, PROMPTS, 8))


def test_a_block_size_over_the_limit_is_left_to_vllm(tmp_path):
    model, floats = save_tiny_4_bit(tmp_path, MODEL, "compressed-tensors")
    arguments = *SMALL, "--enforce-eager", "--block-size=8224"
    with serve(model, tmp_path / "log", *arguments, plugin=True) as server:
        found = server.greedy(PROMPTS[:2], 4)
    assert "block_size is 8224" in server.log.read_text()
    assert_same_but_for_near_ties(found, greedy_in_transformers(floats, MODEL, PROMPTS[:2], 4))


def in_python(script, **variables):
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parent,
        env=os.environ | SETTINGS | {"TECORE_VLLM": "1"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


@pytest.mark.parametrize(
    ("form", "workers", "stored"),
    [
        ("compressed-tensors", 2, "int4g32_bf16"),
        ("awq", 1, "int4g32_bf16z"),
        ("gptq", 1, "int4g32_bf16"),
        ("w8a8", 1, "int8"),
        ("mxfp4", 1, "MXFP4"),
        ("fp8", 1, "fp8"),
        ("fp8-blocks", 1, "fp8"),
        ("fp8-compressed", 1, "fp8"),
        ("nvfp4-compressed", 1, "NVFP4"),
        ("nvfp4-modelopt", 1, "NVFP4"),
    ],
)
def test_quantised_experts(form, workers, stored, tmp_path):
    model, floats = save_tiny_mixture(tmp_path, MODEL, form)
    first, *_, last = 2 * sorted(os.sched_getaffinity(0))
    output = in_python(
        f"import engines; engines.greedy_offline({model!r}, {PROMPTS!r}, 8, {workers})",
        VLLM_CPU_OMP_THREADS_BIND=f"{first}|{last}" if workers == 2 else f"{first}-{last}",
    )
    assert re.search(rf": {stored}\w* experts", output)
    assert " and left 0" in output
    found = json.loads(re.search("^found (.*)", output, re.MULTILINE)[1])
    assert_same_but_for_near_ties(found, greedy_in_transformers(floats, MODEL, PROMPTS, 8))


def test_latent_attention_decodes_on_tecore(tmp_path):
    """Against vLLM's own CPU backend, which is far from transformers on this model."""
    model = save_tiny_latent(tmp_path, MODEL)
    arguments = "--max-model-len=1024", "--enforce-eager", "--attention-backend=CPU_MLA"
    with serve(model, tmp_path / "plain", *arguments, plugin=False) as server:
        wanted = server.greedy(PROMPTS, 8)
    with serve(model, tmp_path / "log", *arguments, plugin=True) as server:
        found = server.greedy(PROMPTS, 8)
        (calls,) = server.calls_during(lambda: server.greedy(["Hello"], 3))
    assert "latent attention, for decodes" in server.log.read_text()
    assert kernel_calls(calls, "attention") >= 2 * 2
    assert_same_but_for_near_ties(found, wanted)


def test_another_version_keeps_its_own_kernels():
    output = in_python(
        "import sys, vllm, vllm.plugins\n"
        "vllm.__version__ = '0.33.0'\n"
        "vllm.plugins.load_general_plugins()\n"
        "assert 'tecore.integrations.vllm.hooks' not in sys.modules"
    )
    assert "tecore supports vLLM 0.32, not 0.33.0" in output


def test_an_encoder_keeps_only_vllms_attention(tmp_path):
    model, texts = "sentence-transformers/all-MiniLM-L6-v2", ["a cat", "a kitten", "tax law"]
    with serve(model, tmp_path / "log", "--enforce-eager", plugin=True) as server:
        cat, kitten, law = (
            x["embedding"] for x in server.post("/v1/embeddings", input=texts)["data"]
        )
    log = server.log.read_text()
    assert "the plugin serves decoder attention" in log
    assert ": layer_norm" in log
    assert ": gelu" in log
    assert "bfloat16 matmul" in log
    assert np.dot(cat, kitten) > 0.6 > 0.3 > np.dot(cat, law)


def test_a_norm_of_mixed_dtypes_is_left_to_vllm_without_a_graph_break():
    output = in_python(
        "import torch\n"
        "from vllm.config import VllmConfig, set_current_vllm_config\n"
        "from vllm.model_executor.layers.layernorm import RMSNorm\n"
        "from tecore.integrations.vllm import rows\n"
        "with set_current_vllm_config(VllmConfig()), torch.no_grad():\n"
        "    norm, x = RMSNorm(64, dtype=torch.float32), torch.randn(3, 64).bfloat16()\n"
        "    assert rows.swap(norm) == ('rms_norm', None)\n"
        "    found = torch.compile(norm, fullgraph=True, backend='eager')(x)\n"
        "    assert torch.equal(found, norm.forward_native(x))"
    )
    assert "differ in dtype" in output
