"""Generate text with a Llama model, on NumPy and tecore alone.

    python examples/generate.py --prompt "What is the capital of France?" [--int8]

It needs `pip install ".[examples]"`. It serves one request and always takes the likeliest
token: an example, not an engine.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import tecore

Array = NDArray[Any]

BLOCK_SIZE = 32
# One user turn in each chat format, under the token that gives the format away.
CHAT_FORMATS = {
    "<|im_start|>": "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    "<|eot_id|>": "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
}


@dataclass
class Layer:
    attention_norm: Array
    qkv: Any
    o: Any
    mlp_norm: Array
    gate_up: Any
    down: Any
    cache: tecore.KVCache


class Llama:
    def __init__(self, folder: Path, capacity: int, int8: bool = False) -> None:
        """Load the model in `folder`, with room for `capacity` tokens."""
        config = json.loads((folder / "config.json").read_text())
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
        extras = any(map(config.get, ("attention_bias", "mlp_bias", "quantization_config")))
        if config["model_type"] != "llama" or scaled or extras:
            raise SystemExit("This example runs float Llama models without biases or RoPE scaling.")
        weights: dict[str, Array] = {}
        for file in folder.glob("*.safetensors"):
            weights |= load_file(file)

        self.int8, self.eps = int8, config["rms_norm_eps"]
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.inner = config["intermediate_size"]
        self.stop_tokens = set(np.ravel(config["eos_token_id"]).tolist())
        self.embedding = weights["model.embed_tokens.weight"]
        self.final_norm = weights["model.norm.weight"]
        dtype = self.embedding.dtype

        theta = rope.get("rope_theta") or config.get("rope_theta", 10000)
        frequency = theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        angle = np.outer(np.arange(capacity), frequency)
        self.cos_sin = np.hstack([np.cos(angle), np.sin(angle)]).astype(dtype)
        blocks = -(-capacity // BLOCK_SIZE)
        self.block_table = np.arange(blocks, dtype=np.int32)[None]  # so a slot is a position

        def linear(*parts: Array) -> Any:
            weight = np.concatenate(parts)  # projections of one input make one matmul
            return tecore.QuantLinear(weight, symmetric=False) if int8 else tecore.Linear(weight)

        def layer(index: int) -> Layer:
            def take(name: str) -> Array:
                return weights.pop(f"model.layers.{index}.{name}.weight")

            return Layer(
                take("input_layernorm"),
                linear(*(take(f"self_attn.{name}_proj") for name in "qkv")),
                linear(take("self_attn.o_proj")),
                take("post_attention_layernorm"),
                linear(take("mlp.gate_proj"), take("mlp.up_proj")),
                linear(take("mlp.down_proj")),
                tecore.KVCache(blocks, self.kv_heads, self.head_dim, BLOCK_SIZE, dtype.name),
            )

        self.layers = [layer(index) for index in range(config["num_hidden_layers"])]
        self.lm_head = linear(weights.get("lm_head.weight", self.embedding))

    def forward(self, tokens: Sequence[int], start: int) -> Array:
        """The logits after `tokens`, which stand from position `start` on."""
        count, heads, kv_heads, dim = len(tokens), self.heads, self.kv_heads, self.head_dim
        positions = np.arange(start, start + count)
        plan = self.layers[0].cache.plan(heads, [0, count], [start + count], self.block_table)

        # Every layer writes to the same few arrays.
        x = self.embedding[list(tokens)]
        residual = np.zeros_like(x)
        widths = (heads + 2 * kv_heads) * dim, heads * dim, 2 * self.inner, self.inner
        qkv, attended, gate_up, gated = (np.empty((count, width), x.dtype) for width in widths)
        query, key, value = np.split(qkv.reshape(count, -1, dim), [heads, heads + kv_heads], axis=1)
        attended_heads = attended.reshape(count, heads, dim)
        quantised = None

        def add_and_norm(weight: Array) -> Any:
            nonlocal quantised
            if not self.int8:
                return tecore.fused_add_rms_norm(x, residual, weight, self.eps, inplace=True)[0]
            quantised, _ = tecore.fused_add_rms_norm_quant(
                x, residual, weight, self.eps, symmetric=False, inplace=True, out=quantised
            )
            return quantised

        for layer in self.layers:
            layer.qkv(add_and_norm(layer.attention_norm), out=qkv)
            tecore.rotary_embedding(positions, query, key, dim, self.cos_sin, inplace=True)
            layer.cache.write(key, value, positions)
            layer.cache.attend(query, plan, out=attended_heads)
            layer.o(attended, out=x)
            layer.gate_up(add_and_norm(layer.mlp_norm), out=gate_up)
            layer.down(tecore.silu_and_mul(gate_up, out=gated), out=x)

        last, _ = tecore.fused_add_rms_norm(x[-1:], residual[-1:], self.final_norm, self.eps)
        return np.asarray(self.lm_head(last)[0])

    def generate(self, prompt: Sequence[int], limit: int) -> Iterator[int]:
        tokens, start = prompt, 0
        for _ in range(limit):
            token = argmax(self.forward(tokens, start))
            yield token
            if token in self.stop_tokens:
                return
            tokens, start = [token], start + len(tokens)


def argmax(logits: Array) -> int:
    """NumPy compares 16-bit floats slowly, but positive floats are in the order of their bits."""
    bits = logits.view(f"i{logits.itemsize}")
    best = bits.argmax()
    return int(best if bits[best] >= 0 else bits.argmin())  # negative ones are in reverse order


def locate(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))


def load_tokenizer(folder: Path) -> Any:
    """From version 1, `tokenizers` encodes only once compiled. transformers still needs 0.x."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def as_chat(folder: Path, prompt: str) -> str:
    """The prompt as a user's turn, or as it is for a model with no chat format known here."""
    settings = folder / "tokenizer_config.json"
    template = json.loads(settings.read_text()).get("chat_template") if settings.exists() else None
    if (file := folder / "chat_template.jinja").exists():
        template = file.read_text()
    formats = (text for token, text in CHAT_FORMATS.items() if token in str(template))
    return next(formats, "{}").format(prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text with a Llama model on tecore.")
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--prompt", default="What is the capital of France?")
    add("--max-tokens", type=int, default=128, metavar="N")
    add("--int8", action="store_true", help="quantise weights and activations")
    add("--kernels", metavar="FILE", help="a library from `tecore build --model`")
    args = parser.parse_args()
    if args.max_tokens < 1 or not args.prompt:
        parser.error("--max-tokens must be positive, and --prompt must not be empty")

    if args.kernels:
        tecore.load(args.kernels)
    folder = locate(args.model)
    tokenizer = load_tokenizer(folder)
    prompt = tokenizer.encode(as_chat(folder, args.prompt)).ids
    model = Llama(folder, len(prompt) + args.max_tokens, args.int8)
    # Kernels are compiled or loaded on first use, which is no part of their speed.
    model.forward(prompt, 0)
    model.forward(prompt[:1], 0)

    tokens, times = [], [time.perf_counter()]
    for token in model.generate(prompt, args.max_tokens):
        tokens.append(token)
        times.append(time.perf_counter())

    print(tokenizer.decode(tokens), end="\n\n")
    print(f"prefill: {len(prompt)} tokens, {len(prompt) / (times[1] - times[0]):.1f} tokens/s")
    if steps := len(tokens) - 1:
        print(f"decode: {steps} tokens, {steps / (times[-1] - times[1]):.1f} tokens/s")


if __name__ == "__main__":
    main()
