"""FP8, NVFP4, MLX, and GPTQ's rarer layouts, against their makers' own decoding."""

import json
import os
import shutil

import numpy as np
import pytest
import tiny_models
from test_checkpoints import ROUNDED, as_float32, edit_json, gguf, rewrite_gguf
from tiny_models import DATA, all_logits, error_of, logits_of, open_exact, saved, torch
from write_makers_data import probe

from tecore.models.checkpoints import open_checkpoint
from tecore.models.checkpoints.base import ExpertLayout
from tecore.models.fields import Fields
from tecore.models.projections import packed
from tecore.models.quantization import read_scheme
from tecore.models.sources import locate
from tecore.models.tensors import DTYPES, NamedTensors
from tecore.models.tracer import trace_model

safetensors = pytest.importorskip("safetensors.torch")

EVERYTHING = bool(os.environ.get("TECORE_TEST_ALL"))  # each format takes several kernels to run
everything = pytest.mark.skipif(not EVERYTHING, reason="set TECORE_TEST_ALL")


def values_of(matrix):
    """Packed, and read back."""
    layer = matrix.form.layer(matrix.read())
    assert layer.format == matrix.format
    return layer.rows(np.arange(matrix.n))


def check_products(folder, only=""):
    checkpoint = open_checkpoint(locate(folder))
    products = json.loads((folder / "products.json").read_text())
    for name in (each for each in products if only in each or EVERYTHING):
        matrix = checkpoint.matrix(name, len(products[name]), 64)
        np.testing.assert_allclose(values_of(matrix) @ probe(64), products[name], atol=2e-6)
        assert checkpoint._scheme.form(name, 64) == matrix.form  # as `build --model` foresees it
    trace_model(open_checkpoint(locate(folder)))  # which accounts for every tensor


@pytest.mark.parametrize("module", ["down_proj", "gate_proj", "o_proj"])
def test_mlx(module):
    check_products(DATA / "mlx-mixed", module)


def test_mlx_experts_with_the_older_name_of_its_settings(tmp_path):
    folder = shutil.copytree(DATA / "mlx-experts", tmp_path / "m")
    edit_json(folder / "config.json", quantization_config=None)
    layout = ExpertLayout(4, 32, 32, ("gate_proj", "up_proj", "down_proj"), False, False, False)
    up, down = open_checkpoint(locate(folder)).experts("model.layers.1.mlp.experts", layout)
    products = json.loads((folder / "products.json").read_text())
    gates, ups, downs = (
        np.reshape(products[f"model.layers.1.mlp.switch_mlp.{x}_proj"], (4, 32))
        for x in ("gate", "up", "down")
    )
    for matrix, wanted in (up, np.hstack([gates, ups])), (down, downs):
        np.testing.assert_allclose(values_of(matrix) @ probe(32), wanted.ravel(), atol=2e-6)
    trace_model(open_checkpoint(locate(folder)))


@pytest.mark.parametrize(("stored", "norm"), [((3, 1, 4), 3), ((3, 4, 1), 2)], ids=["torch", "MLX"])
def test_mlx_hybrids_turn_convolutions_and_hold_the_1_of_norms(stored, norm, tmp_path):
    shutil.copy(DATA / "mlx-mixed" / "config.json", tmp_path)
    taps = torch.arange(12.0).reshape(stored)
    tensors = {"model.conv1d.weight": taps, "model.norm.weight": torch.full((1,), 2.0)}
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    checkpoint = open_checkpoint(locate(tmp_path))
    assert checkpoint.vector("model.conv1d.weight", (3, 1, 4))[1, 0].tolist() == [4, 5, 6, 7]
    assert checkpoint.vector("model.norm.weight", (1,), plus_one=True) == norm


def test_modelopt_nvfp4(tmp_path):
    check_products(DATA / "modelopt-nvfp4")
    older = shutil.copytree(DATA / "modelopt-nvfp4", tmp_path / "m")
    edit_json(older / "config.json", quantization_config=None)
    (older / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    check_products(older)


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("modelopt-nvfp4", "wide"),
        pytest.param("mlx-mixed", "wide", marks=everything),
        pytest.param("mlx-experts", "qwen3-moe", marks=everything),
    ],
)
def test_a_whole_decoder_computes_with_its_makers_weights(name, original):
    """transformers gets the decoded weights, which the tests above hold to their makers'."""
    model, checkpoint = tiny_models.build(original), open_checkpoint(locate(DATA / name))
    layout = ExpertLayout(4, 32, 32, ("gate_proj", "up_proj", "down_proj"), False, False, False)
    for key, parameter in model.state_dict().items():
        module, _, kind = key.rpartition(".")
        if parameter.ndim == 3:
            matrix = checkpoint.experts(module, layout)[kind == "down_proj"]
        elif parameter.ndim == 2:
            matrix = checkpoint.matrix(module, *parameter.shape)
        else:
            continue
        values = packed(matrix).rows(np.arange(matrix.n))
        parameter.copy_(torch.from_numpy(values).reshape(parameter.shape))
    assert mostly(all_logits(open_exact(DATA / name)), logits_of(model)) < ROUNDED


FLOAT = {"type": "float", "num_bits": 8}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


@pytest.mark.parametrize(
    ("weights", "k"),
    [
        (FLOAT | {"strategy": "tensor"}, 200),
        (FLOAT | {"strategy": "channel"}, 200),
        (FLOAT | {"strategy": "block", "block_structure": [128, 128]}, 384),
        (NVFP4, 128),
        pytest.param(NVFP4, 96, marks=everything),
    ],
)
def test_small_floats_of_compressed_tensors(weights, k):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    from tecore.integrations.quantised import compressed_config, quantised_layer

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(k, 256, bias=False))
    settings = compressed_config({"weights": weights})
    config = quantization.QuantizationConfig(config_groups=settings["config_groups"])
    quantization.apply_quantization_config(model, config)
    module, scheme = model[0], model[0].quantization_scheme.weights
    scale = module.weight_scale.data = 2e-4 + torch.rand(module.weight_scale.shape) * 1e-3
    whole = None
    if weights is NVFP4:
        whole = module.weight_global_scale.data.fill_(3001.0)
        scale = module.weight_scale.data = (scale * 5e4).to(torch.float8_e4m3fn).float()
    wanted = quantization.fake_quantize(module.weight.data, scale, None, scheme, global_scale=whole)
    library.ModelCompressor.from_pretrained_model(model).compress_model(model)
    layer = quantised_layer(settings, module.state_dict(), 256, k)
    np.testing.assert_allclose(layer.rows(np.arange(256)), wanted, rtol=3e-7)


def fp8_blocks(weight, block):
    """Quantises it in place. Returns the codes, and the scales that multiply them."""
    *stack, n, k = weight.shape
    scales = 1e-3 + torch.rand(*stack, -(-n // block[0]), -(-k // block[1])) * 1e-3
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :n, :k]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() * spread)
    return codes, scales


def with_fp8_blocks(model, part, block):
    """The model's tensors, with those whose names hold `part` in blocks of FP8."""
    torch.manual_seed(0)
    tensors = {}
    for name, parameter in model.state_dict().items():
        tensors[name] = parameter
        if part in name:
            tensors[name], tensors[f"{name}_scale_inv"] = fp8_blocks(parameter, block)
    return tensors


def test_a_model_in_blocks_of_fp8_with_stacked_experts(tmp_path):
    model = tiny_models.build("mixtral")
    model.config.save_pretrained(tmp_path)
    tensors = with_fp8_blocks(model, "_proj", (24, 128))
    tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [24, 128]}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    layout = ExpertLayout(4, 32, 32, ("gate_proj", "up_proj", "down_proj"), False, False, False)
    up, _ = open_checkpoint(locate(tmp_path)).experts("model.layers.1.mlp.experts", layout)
    wanted = model.get_parameter("model.layers.1.mlp.experts.gate_up_proj").detach().flatten(0, 1)
    np.testing.assert_array_equal(values_of(up), wanted)
    trace_model(open_checkpoint(locate(tmp_path)))
    if EVERYTHING:
        assert mostly(all_logits(open_exact(tmp_path)), logits_of(model)) < 0.02


def mostly(found, expected):
    """The error of nine rows in ten. Rounding may change the experts of the others."""
    return np.quantile([error_of(*rows) for rows in zip(found, expected, strict=True)], 0.9)


def matrix_of(settings, n, k, **tensors):
    named = NamedTensors({f"m.{name}": each for name, each in tensors.items()})
    return read_scheme(Fields(settings), "float16").matrix(named, "m", n, k)


def e4m3(byte, *shape):
    return np.full(shape, byte, np.uint8).view(DTYPES["F8_E4M3"])


FP8, MODELOPT = {"quant_method": "fp8"}, {"quant_method": "modelopt", "quant_algo": "NVFP4"}
FP4 = {"weight": np.zeros((2, 32), "u1"), "weight_scale": e4m3(1, 2, 4)}
FP4 |= {"weight_scale_2": np.ones((), "f4")}
MLX = {"weight": np.zeros((2, 8), "u4"), "scales": np.ones((2, 1), "f2")}


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        (
            FP8,
            {"weight": e4m3(1, 2, 64), "weight_scale_inv": np.float32([[np.inf]])},
            "inv holds inf",
        ),
        (
            FP8,
            {"weight": e4m3(1, 2, 64), "weight_scale_inv": np.ones((2, 2), "f4")},
            "inv has shape",
        ),
        (FP8, {"weight": e4m3(1, 2, 64)}, "weight_scale_inv is missing"),
        (FP8 | {"fmt": "e5m2"}, {}, "fmt = 'e5m2'"),
        (MODELOPT, FP4 | {"weight_scale": e4m3(0x7F, 2, 4)}, "weight_scale holds nan"),
        (MODELOPT, FP4 | {"weight_scale_2": np.array(np.nan, "f4")}, "weight_scale_2 holds nan"),
        (MODELOPT, FP4 | {"weight": np.zeros((2, 31), "u1")}, "weight has shape"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, {}, "W4A8_AWQ"),
        (
            {"bits": 4, "group_size": 64},
            MLX | {"biases": np.float16([[0], [np.inf]])},
            "biases holds",
        ),
        ({"bits": 4, "group_size": 64}, MLX, "biases is missing"),
        ({"quant_method": "awq", "bits": 4, "rotation": "hadamard"}, {}, "rotation"),
        ({"quant_method": "awq", "bits": 4, "backend": "llm-awq"}, {}, "llm-awq"),
        (
            {"quant_method": "gptq", "bits": 4, "format": "gptq_v2", "checkpoint_format": "gptq"},
            {},
            "disagree",
        ),
    ],
)
def test_bad_scales_and_settings_are_named(settings, tensors, message):
    with pytest.raises(ValueError, match=message):
        matrix_of(settings, 2, 64, **tensors).read()


def words_of(fields, bits, dtype):
    """Each row's fields as one stream of bits, lowest first."""
    stream = (fields[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(fields), -1)
    return np.packbits(stream, axis=1, bitorder="little").view(dtype)


def gptq(rng, n, k, group, bits=4, order=None, dtype="i4"):
    """A module's tensors in version 1, as GPTQModel writes them, and its weights."""
    groups = ((np.arange(k) if order is None else order) // group).astype(np.int32)
    scales = (rng.integers(2, 5, (groups.max() + 1, n)) / (8 << bits)).astype(np.float16)
    zeros, codes = rng.integers(0, 1 << bits, scales.shape), rng.integers(0, 1 << bits, (n, k))
    stored = words_of(zeros, bits, dtype) - words_of(np.ones_like(zeros), bits, dtype)
    if bits == 3:
        stored = words_of(zeros - 1 & 7, bits, dtype)
    tensors = {"qweight": words_of(codes, bits, dtype).T, "qzeros": stored, "scales": scales}
    return tensors | {"g_idx": groups}, (codes - zeros[groups].T) * scales[groups].T.astype(float)


@pytest.mark.parametrize(
    ("k", "group", "bits", "reorder", "dtype"),
    [
        (64, 32, 4, False, "i4"),
        (64, 32, 4, False, "i2"),
        (288, 128, 4, False, "i4"),
        (288, 128, 4, True, "i4"),
        *(pytest.param(320, 128, bits, True, "i4", marks=everything) for bits in (2, 3, 4, 8)),
    ],
)
def test_gptq_zero_points_of_0_and_short_groups(k, group, bits, reorder, dtype, rng):
    tensors, weights = gptq(rng, 64, k, group, bits, rng.permutation(k) if reorder else None, dtype)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group}
    np.testing.assert_array_equal(values_of(matrix_of(settings, 64, k, **tensors)), weights)


def test_gptq_settings_for_single_modules():
    dynamic = {"-:.*mlp.gate$": {}, r"+:.*\.1\.": {"bits": 8}, "-:.*o_proj": {}}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": dynamic}
    scheme = read_scheme(Fields(settings), "float16")
    names = "0.mlp.gate", "0.mlp.gate_proj", "0.self_attn.o_proj", "1.self_attn.o_proj"
    forms = [scheme.form(f"model.layers.{name}", 64) for name in names]
    assert [x and (x.bits, x.group_size) for x in forms] == [None, (4, 32), None, (8, 32)]


def test_symmetric_awq_stores_its_zero_points(tmp_path):
    folder = shutil.copytree(DATA / "awq-4", tmp_path / "m")
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": False}
    edit_json(folder / "config.json", quantization_config=settings | {"format": "gemm"})
    found, wanted = (
        open_checkpoint(locate(each)).matrix("model.layers.0.mlp.up_proj", 64, 64).read()
        for each in (folder, DATA / "awq-4")
    )
    np.testing.assert_equal(found, wanted)


@pytest.mark.parametrize("apart", [False, True], ids=["one order for gate and up", "two"])
def test_gptq_experts_that_each_order_their_columns(apart, tmp_path, rng):
    sizes = tiny_models.SIZES | tiny_models.MODELS["mixtral"][1] | {"num_hidden_layers": 1}
    sizes |= {"hidden_size": 64, "intermediate_size": 64}
    torch.manual_seed(0)
    config = tiny_models.transformers.MixtralConfig(**sizes, experts_implementation="eager")
    model = tiny_models.transformers.MixtralForCausalLM(config).eval()
    model.config.save_pretrained(tmp_path)
    tensors = {name: each for name, each in model.state_dict().items() if "experts" not in name}
    experts = model.model.layers[0].mlp.experts
    for nth in range(4):
        gate, up = experts.gate_up_proj.data[nth].chunk(2)
        parts = {"w1": gate, "w3": up, "w2": experts.down_proj.data[nth]}
        for part, weight in parts.items():
            same = part != "w2" and not apart
            order = np.random.default_rng(nth) if same else rng
            stored, values = gptq(rng, 64, 64, 32, order=order.permutation(64))
            weight.copy_(torch.from_numpy(values))
            name = f"model.layers.0.block_sparse_moe.experts.{nth}.{part}"
            tensors |= {f"{name}.{key}": torch.tensor(x.copy()) for key, x in stored.items()}
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    assert mostly(all_logits(open_exact(tmp_path)), logits_of(model)) < ROUNDED


def test_gguf_experts_whose_gate_and_up_differ(tmp_path):
    def mixed(tensor):
        if "gate_exps.weight" not in tensor.name:
            return as_float32(tensor)
        kind = gguf.GGMLQuantizationType.Q8_0
        return gguf.quantize(tensor.data.astype(np.float32), kind), kind

    file = rewrite_gguf("mixtral", tmp_path / "m.gguf", mixed)
    assert mostly(all_logits(open_exact(file)), logits_of(saved("mixtral")[0])) < ROUNDED


def test_gguf_in_fp8_with_a_scale(tmp_path):
    def halved(tensor):
        if tensor.name != "blk.0.attn_q.weight":
            return as_float32(tensor)
        codes = (tensor.data.astype(np.float32) * 2).astype(DTYPES["F8_E4M3"])
        return codes.view(np.int8), None

    scales = {"blk.0.attn_q.scale": np.float32([0.5]), "blk.0.attn_q.input_scale": np.float32([9])}
    file = rewrite_gguf("llama", tmp_path / "m.gguf", halved, more=scales)
    # Not every release of the gguf package knows the type, so I8 becomes it here.
    data, name = bytearray(file.read_bytes()), b"blk.0.attn_q.weight"
    data[data.index(name) + len(name) + 20] = 43
    file.write_bytes(data)
    name = "model.layers.0.self_attn.q_proj"
    matrix = open_checkpoint(locate(file)).matrix(name, 64, 32, bias=True)
    wanted = saved("llama")[0].get_submodule(name).weight.detach()
    np.testing.assert_array_equal(values_of(matrix), wanted)
    trace_model(open_checkpoint(locate(file)))
