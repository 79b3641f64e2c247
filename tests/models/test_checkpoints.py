"""Each format, on files that its makers' code wrote (see write_data.py), and damaged ones."""

import copy
import json
import os
import shutil
import sys
import types

import numpy as np
import pytest
import tiny_models
from tiny_models import DATA, all_logits, error_of, logits_of, open_exact, saved, torch

import tecore
from tecore.models import read_model
from tecore.models.checkpoints import open_checkpoint
from tecore.models.sources import locate
from tecore.models.tracer import trace_model

gguf = pytest.importorskip("gguf")
safetensors = pytest.importorskip("safetensors.numpy")

EXACT = 1e-4
ROUNDED = 5e-2  # activations are rounded to 8 bits, or to 16
EVERYTHING = bool(os.environ.get("TECORE_TEST_ALL"))  # each format takes four kernels to run


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(saved("llama")[1], tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = safetensors.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.save_file(tensors, folder / "model.safetensors")


def rewrite_gguf(
    name, path, change=lambda tensor: (tensor.data, None), fields=(), more=(), **options
):
    """`change` gives a tensor's new data, or None, and its type."""
    reader = gguf.GGUFReader(DATA / f"{name}.gguf")
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents(), **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), field.types[0])
    for key, value in dict(fields).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        data, kind = change(tensor)
        if data is not None:
            writer.add_tensor(tensor.name, data, raw_dtype=kind)
    for key, data in dict(more).items():
        writer.add_tensor(key, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_float32(tensor):
    return tensor.data.astype(np.float32), None


@pytest.mark.parametrize("name", tiny_models.CONVERTIBLE)
def test_gguf_from_the_converter_of_llama_cpp(name, tmp_path):
    model, folder = saved(name)
    file = rewrite_gguf(name, tmp_path / "wide.gguf", as_float32)  # so that no kernel is new
    assert error_of(all_logits(open_exact(file)), logits_of(model)) < EXACT
    assert read_model(DATA / f"{name}.gguf").linears == read_model(folder).linears


def test_gguf_that_is_split_and_mixes_types(tmp_path):
    kinds = dict.fromkeys(["attn_q", "attn_k", "ffn_gate", "token_embd"], "Q8_0")

    def mixed(tensor):
        *_, role, part = tensor.name.split(".")
        if part == "bias" or role not in kinds:
            return as_float32(tensor)
        kind = gguf.GGMLQuantizationType[kinds[role]]
        return gguf.quantize(tensor.data.astype(np.float32), kind), kind

    rewrite_gguf("llama", tmp_path / "m.gguf", mixed, split_max_tensors=13)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for part in parts[0], parts[2]:
        assert error_of(all_logits(open_exact(part)), logits_of(saved("llama")[0])) < ROUNDED
    with pytest.raises(ValueError, match="one of 3 parts"):
        open_exact(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    parts[1].unlink()
    with pytest.raises(FileNotFoundError, match="m-00002-of-00003"):
        open_exact(parts[0])


@pytest.mark.parametrize("share", [0, 1e-4, 0.005, 0.03, 0.5, 0.999])
def test_a_gguf_file_that_is_cut_off(share, tmp_path):
    data = (DATA / "llama.gguf").read_bytes()
    (tmp_path / "cut.gguf").write_bytes(data[: int(share * len(data))])
    with pytest.raises(ValueError, match=r"cut\.gguf is cut off"):
        open_exact(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("new", "fields", "message"),
    [
        ((None, None), {}, r"blk\.1\.ffn_down\.weight is missing"),
        ((np.zeros((32, 32), np.float32), None), {}, r"shape \[32, 32\].*\[32, 64\]"),
        ((np.zeros((32, 64), np.int8), None), {}, r"ffn_down\.weight has type I8"),
        (None, {"llama.attention.clamp_kqv": 8.0}, "clamp_kqv"),
        (None, {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 2.0}, "factor"),
        (None, {"llama.block_count": 1}, r"no use for the tensor blk\.1\."),
        (None, {"general.architecture": "mamba"}, "architecture 'mamba'"),
    ],
)
def test_gguf_that_cannot_run(new, fields, message, tmp_path):
    def change(tensor):
        return new if new and tensor.name == "blk.1.ffn_down.weight" else as_float32(tensor)

    with pytest.raises(ValueError, match=rf"bad\.gguf: .*{message}"):
        open_exact(rewrite_gguf("llama", tmp_path / "bad.gguf", change, fields))


def test_shards_in_bfloat16(tmp_path):
    model = saved("llama")[0]
    copy.deepcopy(model).bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert error_of(all_logits(open_exact(tmp_path)), logits_of(model)) < ROUNDED
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=shards[1].name):
        open_exact(tmp_path)


def test_gemma_3_with_its_vision_tower(tmp_path):
    text = saved("gemma3-scaled")[0]
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = tiny_models.transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision | {"num_hidden_layers": 1}
    )
    model = tiny_models.transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path)
    assert error_of(all_logits(open_exact(tmp_path)), logits_of(text)) < EXACT


def test_tied_embeddings_are_held_once_even_if_stored_twice(folder):
    untied = open_exact(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(all_logits(open_exact(folder)), all_logits(untied))
    edit_tensors(
        folder, lambda all: all.update({"lm_head.weight": all["model.embed_tokens.weight"]})
    )
    assert open_exact(folder).nbytes <= untied.nbytes - 96 * 32 * 4


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lm_head.weight", None, "is missing"),
        ("model.layers.1.mlp.up_proj.bias", None, "is missing"),
        ("model.norm.weight", np.ones(31, np.float32), r"has shape \[31\]"),
        ("model.layers.0.self_attn.k_proj.weight", np.ones((64, 32), np.float32), "has shape"),
        ("model.layers.0.self_attn.k_proj.weight", np.ones((32, 32), np.int8), "has type I8"),
        ("model.layers.0.self_attn.q_norm.weight", np.ones(16, np.float32), ""),
        ("lm_head.bias", np.ones(96, np.float32), "is stored, but"),
    ],
)
def test_a_wrong_tensor_is_named(folder, name, value, message):
    edit_tensors(folder, lambda all: all.pop(name) if value is None else all.update({name: value}))
    with pytest.raises(ValueError, match=f"the tensor {name} ?{message}"):
        open_exact(folder)


def test_the_hub_is_asked_for_one_revision_and_its_reason_is_kept(folder, monkeypatch):
    class LocalEntryNotFoundError(OSError):
        pass

    def download(name, filename, revision):
        assert (name, revision) == ("org/model", "v2")
        if not (folder / filename).exists():
            raise LocalEntryNotFoundError("check your connection")
        return folder / filename

    hub = types.SimpleNamespace(hf_hub_download=download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    shutil.copy(DATA / "llama.gguf", folder / "m.gguf")
    assert read_model("hf:org/model/m.gguf@v2").linears == read_model(folder).linears
    assert open_exact("org/model@v2").nbytes == open_exact(folder).nbytes
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"model\.safetensors of .*check your connection"):
        open_exact("org/model@v2")


def test_weights_that_are_cut_off_or_absent(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is cut off"):
        open_exact(folder)
    file.rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
        open_exact(folder)


def assert_holds_the_weights_of(model, folder):
    """Each matrix, packed and read back. That needs fewer kernels than running it, and is exact."""
    checkpoint = open_checkpoint(locate(folder))
    for name in (name for name, _ in model.named_modules() if name.endswith("_proj")):
        expected = model.get_submodule(name).weight.detach().numpy()
        matrix = checkpoint.matrix(name, *expected.shape)
        found = matrix.form.layer(matrix.read()).rows(np.arange(len(expected)))
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-7)
    trace_model(open_checkpoint(locate(folder)))  # which accounts for every tensor


def on_its_grid(name):
    model = tiny_models.build("wide")
    list(tiny_models.on_a_grid(model, *tiny_models.PACKED[name][1:]))
    return model


@pytest.mark.parametrize("name", tiny_models.PACKED)
def test_gptq_and_awq(name):
    model = on_its_grid(name)
    assert_holds_the_weights_of(model, DATA / name)
    if "-4" in name or EVERYTHING:
        assert error_of(all_logits(open_exact(DATA / name)), logits_of(model)) < ROUNDED
    with pytest.raises(ValueError, match="quantised already"):
        open_exact(DATA / name, quantize="int4")


@pytest.mark.parametrize("variant", ["blank g_idx", "no g_idx", "version 2", "own config file"])
def test_gptq_as_other_writers_save_it(variant, tmp_path):
    folder = shutil.copytree(DATA / "gptq-4", tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]

    def change(tensors):
        for name in list(tensors):
            if name.endswith("g_idx") and variant == "blank g_idx":
                tensors[name] = np.zeros_like(tensors[name])
            if name.endswith("g_idx") and variant == "no g_idx":
                del tensors[name]
            if name.endswith("qzeros") and variant == "version 2":
                tensors[name] = tensors[name] + 0x11111111

    edit_tensors(folder, change)
    if variant == "version 2":
        version = {"checkpoint_format": "gptq_v2"}
        edit_json(folder / "config.json", quantization_config=settings | version)
    if variant == "own config file":
        edit_json(folder / "config.json", quantization_config=None)
        (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
        (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_holds_the_weights_of(on_its_grid("gptq-4"), folder)


def compress(folder, weights, inputs=None, name="wide"):
    """Save the model through compressed-tensors. Returns a float model of the same weights, and
    the logits that the library itself gives."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model, expected = tiny_models.build(name), tiny_models.build(name)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    ignore = ["lm_head", "re:.*k_proj$", "re:.*gate$"]
    config = quantization.QuantizationConfig(config_groups={"group_0": group}, ignore=ignore)
    quantization.apply_quantization_config(model, config)
    for key, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            groups = module.weight.data.reshape(*(*module.weight_scale.shape, 1)[:2], -1)
            low, high = groups.amin(-1) - 0.05, groups.amax(-1)
            scale, zero = quantization.utils.calculate_qparams(low, high, scheme.weights)
            module.weight_scale.data = scale.reshape(module.weight_scale.shape)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero.reshape(module.weight_scale.shape)
            expected.get_submodule(key).weight.data = quantization.fake_quantize(
                module.weight.data, module.weight_scale.data, zero, scheme.weights
            )
            if inputs and not inputs["dynamic"]:
                module.input_scale.data.fill_(0.03)
                module.input_zero_point.data.fill_(0 if inputs["symmetric"] else 11)
    with torch.inference_mode():
        logits = model(torch.tensor([tiny_models.TOKENS])).logits[0].numpy()
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return expected, logits


GROUPS = {"strategy": "group", "group_size": 32}
CHANNELS = {"num_bits": 8, "strategy": "channel"}


@pytest.mark.parametrize(
    ("weights", "inputs"),
    [
        (GROUPS | {"num_bits": 4}, None),
        (GROUPS | {"num_bits": 4, "symmetric": False}, None),
        (CHANNELS | {"symmetric": False}, None),
        (CHANNELS, {"strategy": "token", "dynamic": True}),
        (CHANNELS | {"strategy": "tensor"}, {"dynamic": False, "symmetric": False}),
    ],
    ids=["W4A16", "W4A16-asymmetric", "W8A16-channel", "W8A8", "W8A8-static"],
)
def test_compressed_tensors(weights, inputs, tmp_path):
    model, logits = compress(tmp_path, weights, inputs)
    assert_holds_the_weights_of(model, tmp_path)
    if inputs or EVERYTHING:
        assert error_of(all_logits(open_exact(tmp_path)), logits) < ROUNDED


def test_compressed_tensors_in_activation_order(tmp_path):
    """Its present release no longer writes these, so they are GPTQ's values under its packer."""
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    model, tensors = tiny_models.build("wide"), {}
    for name, linear, scales, zeros, groups in tiny_models.on_a_grid(model, 4, 32, True):
        codes = linear.weight.data / scales[:, groups] + zeros[:, groups]
        tensors |= {
            f"{name}.weight_packed": helpers.pack_to_int32((codes - 8).to(torch.int8), 4),
            f"{name}.weight_zero_point": helpers.pack_to_int32((zeros - 8).to(torch.int8), 4, 0),
            f"{name}.weight_scale": scales,
            f"{name}.weight_g_idx": groups,
        }
    tensors |= {key: each for key, each in model.state_dict().items() if "_proj" not in key}
    model.save_pretrained(tmp_path, state_dict=tensors)
    weights = GROUPS | {"num_bits": 4, "symmetric": False, "actorder": "group"}
    groups = {"group_0": {"targets": ["re:.*_proj"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    assert_holds_the_weights_of(model, tmp_path)


def test_experts_as_transformers_holds_them(tmp_path):
    model = saved("mixtral")[0]
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in safetensors.load_file(
        tmp_path / "model.safetensors"
    )
    assert error_of(all_logits(open_exact(tmp_path)), logits_of(model)) < EXACT


def test_gpt_oss_in_mxfp4(tmp_path, rng):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, folder = (
        tiny_models.build("gpt-oss"),
        shutil.copytree(saved("gpt-oss")[1], tmp_path / "m"),
    )

    def change(tensors):
        for name in [each for each in tensors if each.endswith("_proj")]:
            count, k, n = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = rng.integers(0, 256, (count, n, k // 32, 16), "u1")
            scales = tensors[f"{name}_scales"] = rng.integers(121, 123, blocks.shape[:3], "u1")
            values = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
            model.get_parameter(name).data.copy_(values)

    edit_tensors(folder, change)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    found, expected = all_logits(open_exact(folder)), logits_of(model)
    # Rounding may change the experts of a token whose choice is close.
    assert (
        np.quantile([error_of(*rows) for rows in zip(found, expected, strict=True)], 0.9) < ROUNDED
    )


def compressed(**group):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"g": {"weights": CHANNELS} | group},
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 7}, "bits = 7"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemv"),
        (compressed(input_activations={"type": "float"}), "type = 'float'"),
        (compressed(weights={"num_bits": 4}, input_activations=CHANNELS), "input_activations"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_other_quantisation_is_refused_by_name(folder, settings, message):
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        open_exact(folder)


@pytest.mark.parametrize(
    ("quantize", "bound"), [("int8-grouped", 0.03), ("int8", 0.05), ("int4", 0.4)]
)
def test_quantising_while_loading(quantize, bound):
    model, folder = saved("llama")
    decoder = tecore.Decoder(folder, quantize, progress=False)
    assert bound / 30 < error_of(all_logits(decoder), logits_of(model)) < bound
    assert decoder.nbytes < open_exact(folder).nbytes * 0.7
