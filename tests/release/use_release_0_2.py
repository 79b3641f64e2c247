"""A user's program for release 0.2.0: the names that its docs added. Never edit a call here.

    use_release_0_2.py store | pickles | library | decoder [LIBRARY] | functions | torch | commands

It works in the current folder. `store` wrote stored-by-0.2.0.tar.xz, given model.gguf, and
`pickles`, `library` and `decoder` compare today's results with the ones that it recorded.
"""

import copy
import json
import math
import pickle
import sys
from pathlib import Path

import numpy as np
from use_everything import close, command, floats, normed

import tecore
from tecore import ops

TOKENS = (np.arange(43) ** 2 % 89).tolist()
X = np.sin(np.arange(3 * 64, dtype=np.float32)).reshape(3, 64)
erf = np.vectorize(math.erf)


def own_op():
    from tvm import te

    @tecore.rowwise
    def capped(x, weight, cap: float):
        return te.compute(x.shape, lambda j: cap * te.tanh(x[j] / cap) * weight[j])

    return capped


def made_to_be_pickled():
    weight, bias, rng = floats(16, 64), floats(16), np.random.default_rng(1)
    blocks = rng.integers(0, 256, (16, 2, 18), np.uint8)
    blocks[..., :2] = np.float16([0.25]).view(np.uint8)
    codes, zero_points = rng.integers(0, 16, (16, 64)), rng.integers(0, 16, (16, 2))
    made = {
        "linear": tecore.Linear(weight, bias, backend="te"),
        "epilogue": tecore.Linear(weight, bias, backend="te", epilogue=own_op()),
        "quant": tecore.QuantLinear(weight, bias=bias, backend="te"),
        "static": tecore.QuantLinear(weight, backend="te", input_scale=0.01, input_azp=1),
        "grouped": tecore.GroupedLinear(weight, bias=bias, bits=4, group_size=32),
        "gguf": tecore.GroupedLinear.from_gguf(blocks.reshape(16, 36), "Q4_0", bias=bias),
        "codes": tecore.GroupedLinear.from_codes(
            codes, floats(16, 2), zero_points, bits=4, group_size=32, order=rng.permutation(64)
        ),
        "experts": tecore.Experts(floats(2, 16, 64), floats(2, 64, 8), w13_bias=floats(2, 16)),
        "experts-int4": tecore.Experts(floats(2, 64, 64), floats(2, 64, 32), quantize="int4"),
    }
    for kv_dtype in "auto", "int8":
        cache = tecore.KVCache(1, 2, 16, block_size=16, dtype="float32", kv_dtype=kv_dtype)
        cache.write(floats(5, 2, 16), floats(5, 2, 16), np.arange(5))
        made[f"cache-{kv_dtype}"] = cache
    return made


def result_of(name, thing):
    if isinstance(thing, tecore.KVCache):
        plan = thing.plan(4, np.int32([0, 3]), np.int32([5]), np.int32([[0]]))
        return thing.attend(X.reshape(3, 4, 16), plan)
    if isinstance(thing, tecore.Experts):
        return thing(X, np.float32([[0.75, 0.25]] * 3), np.int32([[0, 1], [1, 0], [0, 1]]))
    return thing(X, weight=X[0, :16], cap=3.0) if name == "epilogue" else thing(X)


def logits_of_model():
    decoder = tecore.Decoder("model.gguf", None, "auto", deterministic=False, progress=False)
    sequence = decoder.sequence()
    first = decoder.extend([sequence], [TOKENS[:40]])
    fork = sequence.fork()
    rest = decoder.extend([sequence, fork], [TOKENS[40:], TOKENS[40:41]], all_logits=True)
    sequence.truncate(39)
    close(decoder.extend(sequences=[sequence], tokens=[TOKENS[39:40]]), first)
    close(rest[3], rest[0])
    assert (len(sequence), len(fork), decoder.vocab_size, decoder.nbytes > 0) == (40, 41, 96, True)
    return np.concatenate([first, rest[:3]])


def store():
    results = {"logits": logits_of_model()}
    for name, thing in made_to_be_pickled().items():
        Path(f"{name}.pickle").write_bytes(pickle.dumps(thing))
        results[name] = result_of(name, thing)
    np.savez("results.npz", **results)
    contents = {"model": "model.gguf", "ops": [own_op()], "dtype": "float32"}
    tecore.build("libkernels.so", target="avx2", header="kernels.h", **contents)
    command("pack libkernels.so model.gguf --context 64 -o model.bin")


def pickles():
    with np.load("results.npz") as results:
        for name in set(results) - {"logits"}:
            thing = pickle.loads(Path(f"{name}.pickle").read_bytes())
            # Another target or kernel may round quantised activations in another way.
            within = 1e-4 if name in ("linear", "epilogue", "experts", "cache-auto") else 0.02
            for each in thing, copy.copy(thing), copy.deepcopy(thing):
                close(result_of(name, each), results[name], within)


def library():
    loaded = tecore.load("libkernels.so")
    close(loaded["capped"](X, X[0], 3.0), 3 * np.tanh(np.float64(X) / 3) * X[0])
    close(tecore.rms_norm(X, X[0], 1e-5), normed(X, X[0]))
    assert json.loads(command("inspect libkernels.so --json"))["format_version"] == 2
    assert "tvm" not in sys.modules


def decoder(path=None):
    if path:
        tecore.load(path)
    with np.load("results.npz") as results:
        close(logits_of_model(), results["logits"], 2e-3)


def activations():
    x = np.float64(X)
    by_erf = x * (1 + erf(x * 0.5**0.5)) / 2
    by_tanh = x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
    for name, wanted in {
        "gelu": by_erf,
        "gelu_tanh": by_tanh,
        "gelu_quick": x / (1 + np.exp(-1.702 * x)),
        "gelu_and_mul": by_erf[:, :32] * x[:, 32:],
        "gelu_tanh_and_mul": by_tanh[:, :32] * x[:, 32:],
    }.items():
        close(getattr(tecore, name)(X), wanted)
        assert name == "gelu" or callable(getattr(ops, name))
    assert all(map(callable, [ops.gelu_new, ops.gelu_fast]))


def functions():
    activations()
    x, weight, bias = np.float64(X), floats(64), floats(64)
    centred = x - x.mean(-1, keepdims=True)
    close(tecore.layer_norm(X, weight=weight, bias=bias, eps=1e-5), normed(centred, weight) + bias)
    close(tecore.gemma_rms_norm(X, weight=weight, eps=1e-5, out=None), normed(x, 1 + weight))
    capped = own_op()
    assert isinstance(capped, tecore.RowwiseOp)
    close(capped(X, weight, cap=3.0, out=np.empty_like(X)), 3 * np.tanh(x / 3) * weight)

    shares, ids = tecore.route(X, k=2, scoring="softmax", renormalize=True)
    assert (ids == np.argsort(-X, kind="stable")[:, :2]).all()
    close(shares.sum(-1), np.ones(3))
    w13, w2 = floats(16, 64), floats(64, 8)
    up, down = tecore.Linear(w13, backend="te"), tecore.Linear(w2, backend="te")
    close(up.rows(np.int64([3, 1])), w13[[3, 1]])
    gate, rest = np.split(x @ w13.T, 2, axis=1)
    experts = tecore.Experts.from_layers(up, down, 1, act="silu")
    wanted = (gate / (1 + np.exp(-gate)) * rest) @ w2.T
    close(experts(X, None, np.zeros((3, 1), np.int32), out=None), wanted)
    assert isinstance(tecore.GroupedLinear(w13).format, str)
    assert all(map(callable, [ops.prepack_moe_weight, ops.cpu_fused_moe]))

    cache = tecore.KVCache(1, 2, 16, 16, "float32", kv_dtype="auto", deterministic=False)
    qkv, no_turn = floats(1, 8, 16), np.float32([[1] * 8 + [0] * 8])
    cache.write_qkv(qkv, np.int64([0]), np.int64([0]), no_turn, neox=True, epsilon=1e-6)
    cache = cache.grown(2)
    cache.copy_blocks([(0, 1)])
    plan = cache.plan(4, np.int32([0, 1]), np.int32([1]), np.int32([[1]]), copy=False)
    close(cache.attend(qkv[:, :4], plan), qkv[:, 6:].repeat(2, 1))


def in_torch():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.Linear(16, 16))
    weight = model[0].weight.detach().clone()
    report = tecore.torch.accelerate(model, quantize=None, kv_dtype="auto", skip=["1"])
    assert (list(report.swapped), list(report.fallbacks)) == (["0"], [])
    tecore.torch.restore(model)
    assert type(model[0]) is torch.nn.Linear
    assert torch.equal(model[0].weight, weight)


def commands():
    for name, words in {
        "build": "--quantize --kv-dtype --header --target",
        "pack": "--quantize --kv-dtype --context --output",
        "check": "--op --hidden",
        "bench": "--op --report",
        "show": "--op",
        "speed": "--help",
    }.items():
        offered = command(f"{name} --help").translate(str.maketrans("[]{},", "     ")).split()
        assert set(words.split()) <= set(offered)


if __name__ == "__main__":
    parts = store, pickles, library, decoder, functions, commands
    {"torch": in_torch, **{part.__name__: part for part in parts}}[sys.argv[1]](*sys.argv[2:])
