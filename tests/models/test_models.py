import dataclasses
import json
import re
import sys
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tecore.models import read_model
from tecore.models.families import all_families
from tecore.models.shape import shape_from_config

LLAMA = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": True,
}


def shape(**changes):
    return shape_from_config("smollm2-135m", LLAMA | changes)


def w8a8(weights=(), inputs=()):
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "weights": int8 | {"strategy": "channel"} | dict(weights),
        "input_activations": int8 | {"strategy": "token", "dynamic": True} | dict(inputs),
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "models" / "smollm2-135m"
    path.mkdir(parents=True)
    (path / "config.json").write_text(json.dumps(LLAMA))
    return path


@pytest.fixture
def hub(folder, monkeypatch):
    """Stands in for huggingface_hub, and lists the names that it was asked for."""
    asked = []

    def download(name, filename, revision):
        asked.append((name, filename, revision))
        if name not in ("org/model", "gpt2"):
            raise OSError("404 Client Error\n\nRepository Not Found") from OSError("it is gated")
        return folder / filename

    module = types.SimpleNamespace(hf_hub_download=download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", module)
    return asked


def test_local_sources_agree(folder, hub):
    for source in (folder, str(folder), folder / "config.json", "models/smollm2-135m/"):
        assert read_model(source) == read_model("SmolLM2-135M") == shape()
    assert hub == []


@pytest.mark.parametrize(
    ("name", "repository", "revision"),
    [
        ("org/model", "org/model", None),
        ("hf:org/model", "org/model", None),
        ("https://huggingface.co/org/model/", "org/model", None),
        ("hf:gpt2", "gpt2", None),
        ("hf:gpt2@v1.0", "gpt2", "v1.0"),
        ("org/model@refs/pr/3", "org/model", "refs/pr/3"),
    ],
)
def test_hub_names(hub, name, repository, revision):
    assert dataclasses.replace(read_model(name), name="smollm2-135m") == shape()
    assert hub == [(repository, "config.json", revision)]


def test_hub_failures_say_what_to_do(hub, monkeypatch):
    with pytest.raises(ValueError, match=r"(?s)org/other.*gated.*404.*Not Found.*smollm2-135m"):
        read_model("org/other")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match="pip install huggingface_hub"):
        read_model("org/model")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("llama3-8b", ValueError, "Did you mean llama-3-8b"),
        ("", ValueError, "empty"),
        ("models/smolm2-135m", FileNotFoundError, "Did you mean models/smollm2-135m"),
        ("modles/smollm2-135m", FileNotFoundError, "Did you mean models/smollm2-135m"),
        ("models", FileNotFoundError, "models/config.json does not exist"),
        ("other/config.json", FileNotFoundError, "does not exist"),
        ("./other", FileNotFoundError, "does not exist"),
        (None, TypeError, "name or a path"),
    ],
)
def test_mistakes_never_reach_the_network(hub, name, error, message):
    with pytest.raises(error, match=message):
        read_model(name)
    assert hub == []


@pytest.mark.parametrize(
    ("name", "billions", "tied"),
    [
        ("smollm2-135m", 0.1345, True),
        ("llama-2-7b", 6.738, False),
        ("llama-3-8b", 8.030, False),
        ("mistral-7b", 7.242, False),
        ("qwen2.5-7b", 7.616, False),
        ("phi-3-mini", 3.821, False),
        ("gemma-2-9b", 9.242, True),
    ],
)
def test_presets_add_up_to_the_published_parameter_counts(name, billions, tied):
    model = read_model(name)
    weights = {layer: n * k for layer, (n, k) in model.linears.items()}
    embeddings = weights.pop("lm_head") * (1 if tied else 2)
    total = embeddings + model.num_layers * sum(weights.values())
    assert total / 1e9 == pytest.approx(billions, rel=5e-4)
    assert model.weights == total


# Projections that run as one matmul, and those of parts that are reported as not covered.
FUSED = {"q_proj": ("k_proj", "v_proj"), "gate_proj": ("up_proj",)}
UNCOUNTED = re.compile(r"linear_attn|per_layer|router|gate$|\.[kv]_proj$|\.up_proj$")
SMALL = {"hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 64, "vocab_size": 300}
SMALL |= {"pad_token_id": 0}
INNER = {"intermediate_size": 96}


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        *((name, INNER) for name in "llama mistral mixtral qwen2 qwen3 phi3 gpt_oss phi".split()),
        *((name, INNER) for name in "gemma gemma2 gemma3_text".split()),
        *((name, INNER) for name in "starcoder2 exaone4 granite olmo2 gpt_neox".split()),
        ("qwen2", INNER | {"num_key_value_heads": None}),
        ("qwen3_moe", INNER | {"moe_intermediate_size": 40, "mlp_only_layers": [1]}),
        ("falcon", {}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 8, "ffn_hidden_size": 96}),
        ("falcon", {"multi_query": False}),
        ("bloom", {}),
        ("mpt", {}),
    ],
)
def test_shapes_are_those_that_transformers_builds(model_type, fields):
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(model_type, **SMALL | fields)
        model = transformers.AutoModelForCausalLM.from_config(config)
    theirs = set()
    for name, module in model.named_modules():
        parent, _, last = name.rpartition(".")
        if isinstance(module, torch.nn.Linear) and not UNCOUNTED.search(name):
            others = (getattr(model.get_submodule(parent), x, None) for x in FUSED.get(last, ()))
            rows = module.out_features + sum(each.out_features for each in others if each)
            theirs.add((rows, module.in_features))
        elif last == "up_proj" and not hasattr(model.get_submodule(parent), "gate_proj"):
            theirs.add(tuple(module.weight.shape))
        elif last == "experts":
            for weight in module.gate_up_proj, module.down_proj:
                theirs.add(tuple(weight.shape[1:])[:: -1 if model_type == "gpt_oss" else 1])

    # As somebody wrote it, and as transformers saves it.
    for written in {"model_type": model_type, **SMALL, **fields}, config.to_dict():
        ours = shape_from_config("", written)
        assert {v for k, v in ours.linears.items() if not UNCOUNTED.search(k)} == theirs


def test_chatglm_which_transformers_does_not_hold():
    config = {"model_type": "chatglm", "hidden_size": 4096, "ffn_hidden_size": 13696}
    config |= {"num_layers": 28, "num_attention_heads": 32, "kv_channels": 128}
    config |= {"multi_query_attention": True, "multi_query_group_num": 2}
    model = shape_from_config("", config | {"padded_vocab_size": 65024})
    weights = {layer: n * k for layer, (n, k) in model.linears.items()}
    total = 2 * weights.pop("lm_head") + model.num_layers * sum(weights.values())
    assert total / 1e9 == pytest.approx(6.243, rel=5e-4)  # ChatGLM3-6B's published size


@pytest.mark.parametrize(
    "model_type", [name for name, each in all_families().items() if "hidden_size" in each.defaults]
)
def test_a_sparse_text_config_gets_the_defaults_of_transformers(model_type):
    transformers = pytest.importorskip("transformers")
    full = transformers.AutoConfig.for_model(model_type).get_text_config().to_dict()
    sparse = {"text_config": {"model_type": model_type}}
    assert shape_from_config("", sparse) == shape_from_config("", full)


def test_optional_fields():
    assert shape(num_key_value_heads=None).num_kv_heads == 9
    assert shape(head_dim=None).head_dim == 64
    assert shape(hidden_act="") == shape()
    assert shape(head_dim=128).linears["o"] == (576, 1152)
    assert shape(dtype="float16").dtype == "float16"
    assert shape(torch_dtype="torch.float32").dtype == "float32"
    assert shape(hidden_size="576", vocab_size=49152.0) == shape()
    assert shape(model_type="phi").linears["gate_up"] == (1536, 576)


def test_a_nested_text_config_wins_over_outer_sizes():
    outer = {"hidden_size": 2048, "dtype": "float16", "vision_config": {}}
    model = shape_from_config("", outer | {"text_config": LLAMA})
    assert (model.linears, model.dtype) == (shape().linears, "float16")
    assert ["vision tower" in sentence for sentence in model.uncovered] == [True]
    with pytest.raises(ValueError, match=r"text_config\.vocab_size"):
        shape_from_config("", {"text_config": LLAMA | {"vocab_size": -1}})


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("symmetric", [True, False])
def test_w8a8(dynamic, symmetric):
    inputs = {"dtype": "int8", "is_dynamic": dynamic, "symmetric": symmetric}
    layers = {"weight": {"dtype": "int8"}, "input_tensors": inputs}
    quark = {"quant_method": "quark", "global_quant_config": layers}
    expected = dataclasses.replace(
        shape(), int8=True, int8_dynamic=dynamic, int8_symmetric=symmetric
    )
    for config in (w8a8(inputs={"dynamic": dynamic, "symmetric": symmetric}), quark):
        assert shape(quantization_config=config) == expected


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_act": "xielu"}, ["'xielu' activation"]),
        ({"model_type": "phi", "hidden_act": None}, []),
        ({"model_type": "gemma2", "hidden_activation": "gelu"}, []),
        ({"kv_lora_rank": 512}, ["MLA"]),
        ({"head_dim": 100}, ["head size 100"]),
        ({"head_dim": 1032}, ["head size 1032"]),
        ({"model_type": "novel"}, ["'novel' is unknown"]),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, []),
        ({"quantization_config": {"quant_method": "gptq", "bits": "8"}}, []),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, ["bitsandbytes"]),
        ({"quantization_config": w8a8(weights={"num_bits": 4})}, ["not covered"]),
        ({"quantization_config": w8a8(weights={"strategy": "group"})}, ["not covered"]),
        ({"quantization_config": w8a8(inputs={"type": "float"})}, ["not covered"]),
    ],
)
def test_uncovered_parts_are_named(changes, words):
    model = shape(**changes)
    assert not model.int8
    for word, sentence in zip(words, model.uncovered, strict=True):
        assert word in sentence


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("hidden_size", bad) for bad in (None, 0, -576, 577, 576.5, True, "big", [576], 10**30)),
        ("intermediate_size", None),
        ("num_hidden_layers", float("inf")),
        ("num_key_value_heads", 4),
        ("torch_dtype", "int4"),
        ("text_config", "llama"),
        ("quantization_config", [8]),
    ],
)
def test_a_broken_field_is_named(folder, field, value):
    (folder / "config.json").write_text(json.dumps(LLAMA | {field: value}))
    with pytest.raises(ValueError, match=rf"config\.json: {field}"):
        read_model(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(folder, encoding):
    text = json.dumps(LLAMA | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
    (folder / "config.json").write_text(text, encoding, newline="\r\n")
    assert read_model(folder) == shape()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not valid JSON"),
        (b'{\n"vocab_size": 1,\n"hidden_size": ', "line 3.*hidden_size"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b"\0" * (17 << 20), "16 MiB"),
    ],
    ids=["empty", "cut-off", "list", "deep", "weights"],
)
def test_files_that_are_no_config(folder, data, message):
    (folder / "config.json").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_model(folder)


_keys = st.sampled_from(
    [*LLAMA, *"head_dim dtype text_config quantization_config num_experts use_qk_norm".split()]
)
_json = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(-1, 600),
        st.integers(),
        st.floats(),
        st.text(max_size=4),
        st.sampled_from(sorted(all_families())),
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_keys, inner, max_size=3),
    max_leaves=4,
)
_tensor = st.dictionaries(st.sampled_from(["num_bits", "type", "symmetric", "dynamic"]), _json)
_quantized = st.fixed_dictionaries({"quantization_config": st.builds(w8a8, _tensor, _tensor)})


@settings(max_examples=max(500, settings().max_examples))
@given(st.dictionaries(_keys, _json, max_size=3) | _quantized)
def test_a_fuzzed_config_gives_a_usable_shape_or_names_a_field(changes):
    try:
        model = shape(**{"num_hidden_layers": 2} | changes)
    except ValueError as error:
        assert any(field in str(error) for field in [*LLAMA, *changes])
    else:
        assert model.num_heads % model.num_kv_heads == 0
        assert model.dtype in ("bfloat16", "float16", "float32")
        assert all(type(n) is int and n > 0 for pair in model.linears.values() for n in pair)
