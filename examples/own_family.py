"""GPT-2, as a family that is written outside tecore.

python examples/own_family.py
tecore build --family examples/own_family.py --model hf:gpt2 -o gpt2.so
"""

import math

from tvm import te

import tecore


@tecore.rowwise
def gelu_new(x):
    def element(j):
        inner = math.sqrt(2 / math.pi) * (x[j] + 0.044715 * x[j] * x[j] * x[j])
        return 0.5 * x[j] * (1 + te.tanh(inner))

    return te.compute(x.shape, element)


@tecore.family("gpt2", defaults={"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True})
def gpt2(model):
    config = model.config
    width, eps = config.hidden_size, config.layer_norm_epsilon
    stored = {"bias": True, "transposed": True}

    x = model.embed("transformer.wte")
    x = x + model.embed_positions("transformer.wpe", config.n_positions)
    for layer in model.layers("transformer.h"):
        layer.ignore("attn.bias", "attn.masked_bias")  # old checkpoints store the causal mask
        qkv = layer.linear("attn.c_attn", layer.layer_norm("ln_1", x, eps), 3 * width, **stored)
        q, k, v = (each.reshape(-1, config.head_dim) for each in qkv.split(width, width, width))
        x = x + layer.linear("attn.c_proj", layer.attention(q, k, v), width, **stored)

        h = layer.layer_norm("ln_2", x, eps)
        h = gelu_new(layer.linear("mlp.c_fc", h, config.intermediate_size, **stored))
        x = x + layer.linear("mlp.c_proj", h, width, **stored)
    return model.head("lm_head", model.layer_norm("transformer.ln_f", x, eps))


if __name__ == "__main__":
    decoder = tecore.Decoder("openai-community/gpt2")
    prompt = decoder.tokenizer.encode("The Eiffel Tower stands in the city of")
    reply = decoder.generate(prompt, max_tokens=16, temperature=0)
    print(decoder.tokenizer.decode([*prompt, *reply]))
