"""Families of any wiring, run on symbols and on float64 arrays. Fusing must change nothing."""

import itertools
import json
import os
import random
import zlib

import numpy as np
import pytest
from safetensors.numpy import save_file
from tvm import te

import tecore
from tecore.models.family import REGISTERED

WIDTH, HEAD = 64, 16  # the vocabulary is as large as the width, so logits are a value like others
CONFIG = {"model_type": "wired", "hidden_size": WIDTH, "vocab_size": WIDTH, "dtype": "float32"}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 4}
TOKENS = np.random.default_rng(0).integers(0, WIDTH, 45).tolist()
AT = np.arange(len(TOKENS))


@tecore.rowwise
def halved(x, bias=None):
    return te.compute(x.shape, lambda j: x[j] * 0.5 if bias is None else x[j] * 0.5 + bias[j])


def growth(at):
    return 1 + at / 64


class Symbolic:
    """Some of a scope's calls, on flat rows."""

    def __init__(self, model):
        self.model, self.linear, self.activation = model, model.linear, model.activation
        self.halved = halved

    def embed(self):
        return self.model.embed("embed")

    def head(self, x):
        return self.model.head("head", x)

    def growth(self):
        return self.model.positions(growth)

    def rms_norm(self, x, heads, gains):
        return self.model.rms_norm(gains, x.reshape(heads, -1)).reshape(-1)

    def layer_norm(self, name, x):
        return self.model.layer_norm(name, x, 1e-6, bias=False)

    def rotary(self, x):
        return self.model.rotary(x.reshape(-1, HEAD)).reshape(-1)

    def attention(self, q, k, v, window=None):
        heads = (each.reshape(-1, HEAD) for each in (q, k, v))
        return self.model.attention(*heads, window=window).reshape(-1)

    def split(self, x, heads, count):
        x = x.reshape(heads, -1)
        return [each.reshape(-1) for each in x.split(*[x.shape[1] // count] * count)]

    def concat(self, heads, *values):
        return self.model.concat(*(each.reshape(heads, -1) for each in values)).reshape(-1)

    def convolution(self, name, x):
        return self.model.causal_conv(name, x, 3)


def in_heads(x, heads=WIDTH // HEAD):
    return x.reshape(len(x), heads, -1)


def flat(x):
    return x.reshape(len(x), -1)


class Numeric:
    """The same calls on [tokens, width]. It makes up each weight that is asked for."""

    def __init__(self):
        self.weights = {}

    def _weight(self, name, *shape):
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        return self.weights.setdefault(f"{name}.weight", values / np.float32(shape[-1] ** 0.5))

    def embed(self):
        return self._weight("embed", WIDTH, WIDTH)[TOKENS].astype(np.float64)

    def linear(self, name, x, width):
        return x @ self._weight(name, width, x.shape[1]).T

    def head(self, x):
        self.hidden = x
        return self.linear("head", x, WIDTH)

    def growth(self):
        return growth(AT)[:, None]

    def activation(self, x, name):
        return (x if name == "silu" else 1) / (1 + np.exp(-x))

    def halved(self, x, bias):
        return x / 2 + (0 if bias is None else bias)

    def rms_norm(self, x, heads, gains):
        x = in_heads(x, heads)
        normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        return flat(normed if gains is None else normed * gains)

    def layer_norm(self, name, x):
        return self.rms_norm(x - x.mean(-1, keepdims=True), 1, self._weight(name, WIDTH))

    def rotary(self, x):
        real, imaginary = np.split(in_heads(x), 2, -1)
        turned = (real + 1j * imaginary) * np.exp(1j * AT[:, None, None] / 1e4 ** (AT[:8] / 8))
        return flat(np.concatenate([turned.real, turned.imag], -1))

    def attention(self, q, k, v, window=None):
        ages = AT[:, None] - AT
        scores = np.einsum("qhd,khd->hqk", in_heads(q), in_heads(k)) / HEAD**0.5
        scores = np.where((ages >= 0) & (ages < (window or len(AT))), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        return flat(np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), in_heads(v)))

    def split(self, x, heads, count):
        return [flat(each) for each in np.split(in_heads(x, heads), count, -1)]

    def concat(self, heads, *values):
        return flat(np.concatenate([in_heads(each, heads) for each in values], -1))

    def convolution(self, name, x):
        taps, padded = self._weight(name, WIDTH, 1, 3)[:, 0], np.pad(x, ((2, 0), (0, 0)))
        return sum(padded[tap : tap + len(x)] * taps[:, tap] for tap in range(3))


@pytest.fixture
def check(tmp_path):
    """Runs a function of `Symbolic`'s calls in a Decoder, against the same on `Numeric`'s."""

    def run(function):
        logits = function(numeric := Numeric())
        save_file(numeric.weights, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(CONFIG))
        tecore.family("wired")(lambda model: function(Symbolic(model)))
        decoder = tecore.Decoder(tmp_path, kv_dtype="float32", progress=False)
        pair = decoder.sequence(), decoder.sequence()
        for tokens, options, expected in [
            ([TOKENS[:30], TOKENS[:7]], {"last": 2}, logits[[28, 29, 5, 6]]),
            ([TOKENS[30:35], TOKENS[7:8]], {"hidden": True}, numeric.hidden[[34, 7]]),
            ([TOKENS[35:36], TOKENS[8:]], {"all_logits": True}, logits[[35, *AT[8:]]]),
        ]:
            found = decoder.extend(pair, tokens, **options)
            np.testing.assert_allclose(found, expected, rtol=0, atol=5e-4 * np.abs(expected).max())

    yield run
    del REGISTERED["wired"]


def a_cache_whose_first_result_is_unused(calls):
    x = calls.embed()
    q, k, v = (calls.linear(name, x, WIDTH) for name in "qkv")
    calls.attention(x, k, v)
    return calls.head(calls.attention(q, k, v))


def a_cache_that_the_hidden_states_do_not_need(calls):
    x = calls.embed()
    return calls.head(x) + calls.attention(x, x, x)


def a_product_of_the_heads_input(calls):
    x = calls.embed()
    return calls.linear("beside", x, WIDTH) + calls.head(x)


def an_array_that_the_family_goes_on_to_change(calls):
    x, gains = calls.embed(), np.ones((1, WIDTH), np.float32)
    for _ in range(2):
        x = x + calls.rms_norm(x, 1, gains)
        gains /= 2
    return calls.head(x)


def an_argument_name_that_the_prologue_has_too(calls):
    y = calls.linear("first", calls.halved(calls.embed(), None), WIDTH)
    return calls.head(calls.halved(y, np.ones(WIDTH)))


@pytest.mark.parametrize(
    "function",
    [
        a_cache_whose_first_result_is_unused,
        a_cache_that_the_hidden_states_do_not_need,
        a_product_of_the_heads_input,
        an_array_that_the_family_goes_on_to_change,
        an_argument_name_that_the_prologue_has_too,
    ],
)
def test_odd_wirings(check, function):
    check(function)


class RandomFamily:
    """Each step reads some recent values, and adds its own."""

    def __init__(self, seed, calls):
        self.random, self.rng, self.calls = random.Random(seed), np.random.default_rng(seed), calls
        self.values, self.caches = [calls.embed()], []
        self.names = map("module{}".format, itertools.count())

    def logits(self):
        self.grow(self.random.randint(2, 9))
        self.values.append(logits := self.calls.head(self.values[-1] + self.recent()))
        self.grow(self.random.choice([0, 0, 2]))
        return logits + self.values[-1]

    def chance(self, share):
        return self.random.random() < share

    def recent(self):
        return self.values[-1 - min(int(self.random.expovariate(0.6)), len(self.values) - 1)]

    def linear(self, x, count=1):
        return self.calls.linear(next(self.names), x, count * WIDTH)

    def norm(self, x, heads):
        gains = self.rng.random((heads, WIDTH // heads)) + 0.5
        return self.calls.rms_norm(x, heads, self.random.choice([None, gains, gains[0]]))

    def grow(self, count):
        for _ in range(count):
            x, other, heads = self.recent(), self.recent(), self.random.choice([1, 4])
            self.values += self.random.choice(self.steps(x, other, heads))()

    def steps(self, x, other, heads):
        calls, choice = self.calls, self.random.choice
        return [
            *[lambda: [self.linear(x)], lambda: [x + other], lambda: self.attend(x)] * 3,
            lambda: [x * choice([0.7, other, self.rng.random(WIDTH), calls.growth()])],
            lambda: [x * calls.activation(other, choice(["silu", "sigmoid"]))],
            lambda: [calls.activation(self.linear(x), "silu") * self.linear(x)],
            lambda: [self.norm(x, heads)],
            lambda: [calls.layer_norm(next(self.names), x)],
            lambda: [calls.halved(x, choice([None, other, self.rng.random(WIDTH)]))],
            lambda: [calls.convolution(next(self.names), x)],
            lambda: calls.split(self.linear(x, 2), heads, 2),
            lambda: calls.split(calls.concat(1, x, other), heads, 2),
            lambda: [calls.concat(heads, *self.random.choices(calls.split(x, heads, 2), k=2))],
        ]

    def attend(self, x):
        calls, turns = self.calls, self.chance(0.7)

        def prepared(value, turns):
            value = self.norm(value, 4) if self.chance(0.5) else value
            value = calls.rotary(value) if turns and self.chance(0.9) else value
            self.values += [value] * self.chance(0.15)
            return value

        if self.chance(0.3):
            q, k, v = calls.split(self.linear(x, 3), 1, 3)
        else:
            q, k, v = (self.linear(x) if self.chance(0.8) else self.recent() for _ in "qkv")
        if not self.caches or self.chance(0.6):
            v = k if self.chance(0.15) else v
            self.caches.append(
                (prepared(k, turns), prepared(v, False), self.random.choice([None, 9]))
            )
        q = prepared(q, turns) * (calls.growth() if self.chance(0.3) else 1)
        return [calls.attention(q, *self.random.choice(self.caches[-2:]))] * self.chance(0.7)


@pytest.mark.skipif(not os.environ.get("TECORE_TEST_ALL"), reason="set TECORE_TEST_ALL")
@pytest.mark.parametrize("seed", range(200))
def test_random_wirings(check, seed):
    check(lambda calls: RandomFamily(seed, calls).logits())
