"""Time transformers or vLLM with and without tecore, one after the other.

    python examples/benchmark_integrations.py transformers
    python examples/benchmark_integrations.py generate --tokens 128 --quantize int8
    python examples/benchmark_integrations.py encoder --dtype float32 --tokens 128
    .venv-vllm/bin/python examples/benchmark_integrations.py vllm

The text is Python's own language reference, from pydoc. Each variant runs in a fresh process.
`generate` compares transformers' `generate` on tecore with `Decoder`. `encoder` embeds a batch, and
its plain variant is always float32.
"""

import argparse
import functools
import math
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

BATCH = 16
ENCODED = 29  # texts in a batch
DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
VLLM_SETTINGS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}


def token_ids(model):
    from transformers import AutoTokenizer

    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    return AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids


def best_rates(jobs, repeats):
    """Each job returns how many tokens it handled. The result is its best tokens a second."""

    def rate(job):
        start = time.perf_counter()
        return job() / (time.perf_counter() - start)

    return {name: max(rate(job) for _ in range(repeats)) for name, job in jobs.items()}


def measure_transformers(variant, options):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    import tecore.torch

    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    if variant != "plain":
        tecore.torch.accelerate(model, "int8" if variant == "tecore-int8" else options.quantize)
    if options.hooks:  # which keep it off Decoder's step
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
    texts = torch.tensor(token_ids(options.model)[: 2 * options.tokens]).view(2, 1, -1)
    loss = sum(model(ids, labels=ids).loss.item() for ids in texts) / len(texts)
    prompt, cache = texts[0], DynamicCache(config=model.config)

    def prefill():
        cache.reset()
        model(prompt, past_key_values=cache, logits_to_keep=1)
        return options.tokens

    def decode():
        """`generate` finds all but the last token in the cache, so each step is a decode."""
        ids, steps = torch.cat([prompt, texts[1][:, :1]], 1), options.steps
        limits = {"min_new_tokens": steps, "max_new_tokens": steps, "do_sample": False}
        model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **limits)
        cache.crop(-steps)
        return steps

    rates = best_rates({"prefill": prefill, "decode": decode}, options.repeats)
    return rates | {"perplexity": math.exp(loss)}


def measure_generate(variant, options):
    if variant == "tecore":
        return measure_transformers(variant, options)
    import tecore

    decoder = tecore.Decoder(options.model, options.quantize)
    sequence = decoder.sequence()
    first = decoder.extend([sequence], [token_ids(options.model)[: options.tokens]])

    def decode():
        logits = first
        for _ in range(options.steps):
            logits = decoder.extend([sequence], [[int(logits.argmax())]])
        sequence.truncate(options.tokens)
        return options.steps

    return best_rates({"decode": decode}, options.repeats)


def measure_encoder(variant, options):
    import torch
    from transformers import AutoModel

    import tecore.torch

    torch.set_grad_enabled(False)
    ids = torch.tensor(token_ids(options.model)[: ENCODED * options.tokens]).view(ENCODED, -1)
    model = AutoModel.from_pretrained(options.model, dtype="float32")
    exact = model(ids)[0].mean(1)
    if variant != "plain":
        model.to(getattr(torch, options.dtype))
        tecore.torch.accelerate(model, "int8" if variant == "tecore-int8" else None)
    cosine = torch.cosine_similarity(model(ids)[0].float().mean(1), exact).min().item()

    def encode():
        model(ids)
        return ids.numel()

    return best_rates({"encode": encode}, options.repeats) | {"cosine": cosine}


def measure_vllm(variant, options):
    for name, value in VLLM_SETTINGS.items():
        os.environ.setdefault(name, value)
    os.environ["TECORE_VLLM"] = "0" if variant == "plain" else "1"
    from vllm import LLM, SamplingParams

    llm = LLM(
        options.model,
        dtype=options.dtype,
        max_model_len=options.tokens + options.steps + 1,
        enable_prefix_caching=True,
    )
    ids, tokens = token_ids(options.model), options.tokens
    # No two prompts share a block.
    starts = iter(range(0, len(ids) - tokens, len(ids) // (2 * BATCH + options.repeats)))
    prompts = ({"prompt_token_ids": ids[start : start + tokens + 1]} for start in starts)

    def generate(batch, steps):
        sampling = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)
        return llm.generate(batch, sampling, use_tqdm=False)

    def prefill():
        (output,) = generate([{"prompt_token_ids": next(prompts)["prompt_token_ids"][:-1]}], 1)
        assert output.num_cached_tokens == 0
        return tokens

    def decode(batch):
        """The prefix cache holds all but each prompt's last token, so each step is a decode."""
        outputs = generate(batch, options.steps)
        assert all(output.num_cached_tokens == tokens for output in outputs)
        return len(batch) * options.steps

    batch = [next(prompts) for _ in range(BATCH)]
    generate(batch, 2)
    jobs = {
        f"decode of {BATCH}": functools.partial(decode, batch),
        "decode of 1": functools.partial(decode, batch[:1]),
        "prefill": prefill,
    }
    try:
        return best_rates(jobs, options.repeats)
    finally:
        llm.llm_engine.engine_core.shutdown()


def main():
    engines = {
        "transformers": (measure_transformers, ("plain", "tecore", "tecore-int8")),
        "generate": (measure_generate, ("Decoder", "tecore")),
        "encoder": (measure_encoder, ("plain", "tecore", "tecore-int8")),
        "vllm": (measure_vllm, ("plain", "tecore")),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=engines)
    parser.add_argument("--model", help=f"{DECODER} by default, or {ENCODER}")
    parser.add_argument("--hooks", action="store_true", help="run transformers module by module")
    parser.add_argument("--quantize", help="for `generate` and `transformers`, as in `accelerate`")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    parser.add_argument("--tokens", type=int, default=2048, help="a multiple of 128")
    parser.add_argument("--steps", type=int, default=32, help="tokens to decode")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    if options.tokens % 128 or min(options.tokens, options.steps, options.repeats) < 1:
        parser.error("the counts must be positive, and --tokens a multiple of 128")
    options.model = options.model or (ENCODER if options.engine == "encoder" else DECODER)
    measure, variants = engines[options.engine]
    results = {}
    for variant in variants:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[variant] = process.submit(measure, variant, options).result()
    print(f"\n{options.engine}, {options.dtype}, {options.tokens} tokens; speeds in tokens/s")
    for name, plain in results[variants[0]].items():
        cells = (
            f"{variant} {each[name]:.5g} ({each[name] / plain:.3f}x)"
            for variant, each in results.items()
        )
        print(f"{name:>13}: {', '.join(cells)}")


if __name__ == "__main__":
    main()
