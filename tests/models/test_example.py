"""examples/generate.py, on a real model."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tecore

for package in "huggingface_hub", "jinja2", "safetensors", "tokenizers":
    pytest.importorskip(package)

SCRIPT = Path(__file__).parents[2] / "examples" / "generate.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

RUN_WITHOUT_TORCH = """
import runpy, sys
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
assert "torch" not in sys.modules, "torch was imported"
"""

TEXT = """\
The river rises in the hills north of the town and reaches the sea after ninety miles. For most of
that way it is too shallow for anything but a canoe, so the first mills were built where the valley
narrows and the water falls quickly. Farmers brought their grain by cart in the autumn, waited for
it to be ground, and traded news while they waited. In time a market grew up beside the bridge, then
an inn, a school and a bank. When the railway came in 1868, it followed the same valley, because no
other route was level enough. Flour could now reach the coast in three hours instead of four days,
but cheaper flour could also come the other way, and within twenty years all but one of the mills
had closed. The last was turned into a power station, which lit the streets until the war. Today it
is a museum. Visitors can see the wheel turning on Sundays, read the miller's account books, and buy
a small bag of flour at the door. Children usually ask two questions: how heavy are the stones, and
what happens when the river freezes? The stones weigh about a ton each. As for the ice, the miller
broke it every morning with an iron bar, and his diary shows that he did not enjoy the work. He
wrote that the winter of 1881 was the coldest that anyone could remember, and that the wheel stood
still for eleven days, during which he mended sacks and taught his daughter to keep the accounts.
"""


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--int8"]], ids=["bfloat16", "int8"])
def test_it_answers_without_torch(flags):
    arguments = [
        "--model",
        MODEL,
        "--prompt",
        "What is the capital of France?",
        "--max-tokens",
        "16",
    ]
    command = [sys.executable, "-c", RUN_WITHOUT_TORCH, SCRIPT, *arguments, *flags]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "Paris" in output
    assert re.search(r"prefill: .* tokens/s\ndecode: .* tokens/s\n$", output)


@pytest.mark.network
@pytest.mark.slow
def test_logits_are_more_accurate_than_those_of_transformers_in_bfloat16():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokens = tecore.Tokenizer(MODEL).encode(TEXT)
    assert len(tokens) > 300

    # A prefill, decodes, a second chunk, and decodes to the end.
    ends = [40, *range(41, 100), 280, *range(281, len(tokens) + 1)]
    decoder = tecore.Decoder(MODEL)
    sequence = decoder.sequence()
    ours = np.vstack([decoder.extend([sequence], [tokens[len(sequence) : end]]) for end in ends])

    def theirs(dtype):
        peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        with torch.inference_mode():
            return peer(torch.tensor([tokens])).logits[0].float().numpy()[np.array(ends) - 1]

    exact = theirs(torch.float32)
    assert np.linalg.norm(ours - exact) <= np.linalg.norm(theirs(torch.bfloat16) - exact)
