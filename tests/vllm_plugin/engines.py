"""Real vLLM servers on loopback, and small checkpoints for them."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests

SETTINGS = {
    # Without these vLLM opens sockets to outside addresses.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # opens /collective_rpc, through which `Probe` is asked
}
START_SECONDS = 900


class Probe:
    """vLLM mixes this into its workers."""

    def start_counting(self):
        """Count, by name, the calls of built-in functions. tecore's kernels are such functions."""
        self.calls = calls = Counter()

        def note(frame, event, function):
            if event == "c_call":
                calls[function.__name__] += 1

        sys.setprofile(note)

    def stop_counting(self):
        sys.setprofile(None)
        return dict(self.calls)


@dataclass
class Server:
    url: str
    log: Path

    def post(self, path, **body):
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            response = session.post(self.url + path, json=body, timeout=600)
        assert response.ok, response.text
        return response.json()

    def greedy(self, prompts, tokens):
        """For each prompt and step: the token chosen, and the top log-probabilities by token."""
        options = {"temperature": 0, "max_tokens": tokens, "logprobs": 5, "ignore_eos": True}
        answer = self.post(
            "/v1/completions", prompt=prompts, return_tokens_as_token_ids=True, **options
        )
        found = (choice["logprobs"] for choice in answer["choices"])
        return [list(zip(each["tokens"], each["top_logprobs"], strict=True)) for each in found]

    def calls_during(self, work):
        """One count for each worker."""
        self.post("/collective_rpc", method="start_counting")
        work()
        return self.post("/collective_rpc", method="stop_counting")["results"]


@contextlib.contextmanager
def serve(model, log, *arguments, plugin, **variables):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    variables |= SETTINGS | {"TECORE_VLLM": str(int(plugin)), "PYTHONPATH": paths}
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    # This build's `vllm` command fails, looking for a distribution that is not named vllm-cpu.
    command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += [f"--model={model}", "--dtype=bfloat16"]
    command += ["--host=127.0.0.1", f"--port={port}", "--worker-extension-cls=engines.Probe"]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, *arguments],
            env={"VLLM_CPU_OMP_THREADS_BIND": cores} | os.environ | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        yield Server(f"http://127.0.0.1:{port}", log)
    finally:
        workers = psutil.Process(process.pid).children(True) if process.poll() is None else []
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        for each in process, *workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


def save_tiny_w8a8(folder, tokenizer):
    """A random Qwen2 (so with biases) with a sliding window, in compressed-tensors' format.
    Attention is quantised for each token, one MLP statically with zero points, and one not at all.
    Returns its path, and the model as it was before quantising."""
    import torch
    import transformers
    from safetensors.torch import save_file

    def group(target, **activations):
        weights = {"num_bits": 8, "type": "int", "symmetric": True}
        strategy = "channel" if activations["dynamic"] else "tensor"
        return {
            "targets": [target],
            "weights": weights | {"strategy": strategy},
            "input_activations": weights | activations,
        }

    torch.manual_seed(0)
    tokenizer = copied_tokenizer(tokenizer, folder)
    config = transformers.Qwen2Config(
        **{"vocab_size": len(tokenizer), "hidden_size": 256, "intermediate_size": 256}
        | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 0}
        | {"initializer_range": 0.05, "architectures": ["Qwen2ForCausalLM"]}
    )
    floats, tensors = transformers.Qwen2ForCausalLM(config).eval(), {}
    for name, tensor in floats.state_dict().items():
        layer, static = name.removesuffix(".weight"), ".0.mlp." in name
        if name.endswith("bias"):
            tensor.normal_(0, 0.5)
        tensors[name] = tensor.bfloat16()
        if layer.endswith("_proj") and ".1.mlp." not in name:
            scale = (tensor.abs().max()[None] if static else tensor.abs().amax(1, True)) / 127
            tensors[name], tensors[f"{layer}.weight_scale"] = (tensor / scale).round().char(), scale
            if static:
                tensors[f"{layer}.input_scale"] = torch.tensor([0.04 if "up" in name else 0.03])
                tensors[f"{layer}.input_zero_point"] = torch.tensor([-9], dtype=torch.int8)
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head", r"re:.*\.1\.mlp\..*"],
        "config_groups": {
            "dynamic": group("re:.*self_attn.*_proj", dynamic=True, strategy="token"),
            "static": group("re:.*mlp.*_proj", dynamic=False, strategy="tensor", symmetric=False),
        },
    }
    save_file(tensors, folder / "model.safetensors")
    settings = config.to_dict() | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(settings))
    return str(folder), floats


def copied_tokenizer(name, folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_tiny_4_bit(folder, tokenizer, form):
    """A random Gemma 2, as `accelerate` saves it, or as AWQ or GPTQ would. Returns its path, and a
    float model of the same weights."""
    import torch
    import transformers

    import tecore.torch

    torch.manual_seed(0)
    tokenizer = copied_tokenizer(tokenizer, folder)
    config = transformers.Gemma2Config(
        **{"vocab_size": len(tokenizer), "hidden_size": 128, "intermediate_size": 256}
        | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"head_dim": 64, "initializer_range": 0.1, "architectures": ["Gemma2ForCausalLM"]},
        attn_implementation="eager",
    )
    model = transformers.Gemma2ForCausalLM(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # large enough for the layers to outweigh the embedding
            parameter.normal_(0 if name == "model.norm.weight" else 2, 0.2)
    if form == "compressed-tensors":
        tecore.torch.accelerate(model, "int4", skip="model.norm")
        model.save_pretrained(folder)
        tecore.torch.restore(model)
        return str(folder), model

    tensors = {}
    for name, weight in model.named_parameters():
        is_linear = name.endswith("_proj.weight")
        tensors |= random_codes(name, weight, form) if is_linear else {name: weight.bfloat16()}
    save(folder, config, tensors, form)
    return str(folder), model


def random_codes(name, weight, form):
    """A matrix's tensors in that form. `weight` is overwritten with what they stand for."""
    import torch

    def words(codes):
        nibbles = codes.unflatten(-1, (-1, 8))[..., order].long()
        return (nibbles << 4 * torch.arange(8)).sum(-1).int().contiguous()

    (n, k), layer, awq = weight.shape, name.removesuffix(".weight"), form == "awq"
    if form in SMALL_FLOATS:
        return {f"{layer}.{key}": x for key, x in random_small_floats(weight, form).items()}
    if form == "w8a8":
        codes, scales = torch.randint(-127, 128, (n, k)).char(), (1 + torch.rand(n, 1)) / 1500
        weight.copy_(codes * scales)
        return {name: codes, f"{layer}.weight_scale": scales}
    order = [0, 2, 4, 6, 1, 3, 5, 7] if awq else list(range(8))
    codes, scales = torch.randint(16, (k, n)), (0.01 + torch.rand(k // 32, n) / 50).bfloat16()
    zeros = torch.randint(6, 10, scales.shape) if awq else torch.full(scales.shape, 8)
    weight.copy_(((codes.view(-1, 32, n) - zeros[:, None]) * scales[:, None].float()).view(k, n).T)
    return {
        f"{layer}.qweight": words(codes) if awq else words(codes.T).T.contiguous(),
        f"{layer}.scales": scales,
        f"{layer}.qzeros": words(zeros if awq else zeros - 1),
    }


def random_small_floats(weight, form):
    """As `random_codes`. Each matrix has scales of its own, which fusing must not round to one."""
    import torch

    (n, k), factor = weight.shape, 0.5 + torch.rand(1)
    if form.startswith("fp8"):
        codes = (50 * torch.randn(n, k)).to(torch.float8_e4m3fn)
        if form == "fp8-blocks":
            scales = (1 + torch.rand(n // 128, k // 128)) / 1000
            weight.copy_(codes.float() * scales.kron(torch.ones(128, 128)))
            return {"weight": codes, "weight_scale_inv": scales}
        weight.copy_(codes.float() * factor / 700)
        return {"weight": codes, "weight_scale": factor / 700}
    codes, levels = torch.randint(16, (n, k)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scales, factor = (20 + 20 * torch.rand(n, k // 16)).to(torch.float8_e4m3fn), factor / 1000
    values = torch.cat([levels, -levels])[codes] * scales.float().repeat_interleave(16, 1)
    weight.copy_(values * factor)
    packed, one = (codes[:, ::2] | codes[:, 1::2] << 4).byte(), torch.ones(1)
    if form == "nvfp4-modelopt":
        return {
            "weight": packed,
            "weight_scale": scales,
            "weight_scale_2": factor[0],
            "input_scale": one[0],
        }
    tensor_scales = {"weight_global_scale": 1 / factor, "input_global_scale": one}
    return {"weight_packed": packed, "weight_scale": scales, **tensor_scales}


def compressed(layout, weights, inputs):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    floats = ["lm_head", "re:.*mlp.gate$"]
    return {"quant_method": "compressed-tensors", "format": layout, "ignore": floats} | {
        "config_groups": {"all": group}
    }


INT8, FP8 = ({"num_bits": 8, "type": kind, "symmetric": True} for kind in ("int", "float"))
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
DYNAMIC = {"quant_method": "fp8", "activation_scheme": "dynamic"}
DYNAMIC["ignored_layers"] = ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
SMALL_FLOATS = {
    "fp8": DYNAMIC,
    "fp8-blocks": DYNAMIC | {"weight_block_size": [128, 128]},
    "fp8-compressed": compressed(
        "float-quantized",
        FP8 | {"strategy": "tensor"},
        FP8 | {"strategy": "tensor", "dynamic": True},
    ),
    "nvfp4-compressed": compressed("nvfp4-pack-quantized", NVFP4, NVFP4 | {"dynamic": "local"}),
    "nvfp4-modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    | {"ignore": ["lm_head", "*.mlp.gate"]},
}


def save(folder, config, tensors, form):
    from safetensors.torch import save_file

    per_token = INT8 | {"strategy": "token", "dynamic": True}
    quantization = {"quant_method": form} | {
        "awq": {"bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
        "gptq": {"bits": 4, "group_size": 32, "sym": True, "desc_act": False},
        "w8a8": compressed("int-quantized", INT8 | {"strategy": "channel"}, per_token),
        **SMALL_FLOATS,
        "mxfp4": {},
    }[form]
    save_file(tensors, folder / "model.safetensors")
    settings = config.to_dict() | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(settings))


def greedy_in_transformers(model, tokenizer, prompts, tokens):
    """In the form of `Server.greedy`."""
    import transformers

    def one(prompt):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        steps = model.generate(
            **encode(prompt, return_tensors="pt"), max_new_tokens=tokens, **options
        )
        for logits in steps.logits:
            values, ids = logits[0].log_softmax(0).topk(20)
            names = [f"token_id:{each}" for each in ids.tolist()]
            yield names[0], dict(zip(names, values.tolist(), strict=True))

    encode = transformers.AutoTokenizer.from_pretrained(tokenizer)
    return [list(one(prompt)) for prompt in prompts]


def save_tiny_mixture(folder, tokenizer, form="float"):
    """A random Qwen3-MoE, or gpt-oss for MXFP4. Every token takes all its experts, so no near tie
    decides a route. Returns its path, and a float model of the same weights."""
    import torch
    import transformers

    import tecore.torch

    torch.manual_seed(0)
    tokenizer = copied_tokenizer(tokenizer, folder)
    config = transformers.AutoConfig.for_model(
        "gpt_oss" if form == "mxfp4" else "qwen3_moe",
        **{"vocab_size": len(tokenizer), "hidden_size": 128, "moe_intermediate_size": 128}
        | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 128}
        | {"head_dim": 64, "initializer_range": 0.08},
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    config.architectures = [type(model).__name__]
    if form in ("float", "compressed-tensors"):
        if form != "float":
            tecore.torch.accelerate(model, "int4", skip="model.norm")
        model.save_pretrained(folder)
        tecore.torch.restore(model)
        return str(folder), model
    tensors = {}
    for name, weight in model.named_parameters():
        stem, _, last = name.rpartition(".")
        if weight.ndim == 3 and form == "mxfp4":
            tensors |= random_mxfp4(name, weight)
        elif weight.ndim == 3:
            roles = last.split("_")[:-1]
            for number, expert in enumerate(weight):
                for role, part in zip(roles, expert.chunk(len(roles)), strict=True):
                    tensors |= random_codes(f"{stem}.{number}.{role}_proj.weight", part, form)
        elif name.endswith("_proj.weight") and form != "mxfp4":
            tensors |= random_codes(name, weight, form)
        else:
            tensors[name] = (weight.normal_(0, 0.3) if "bias" in last else weight).bfloat16()
    save(folder, config, tensors, form)
    return str(folder), model


def save_tiny_latent(folder, tokenizer):
    """A random DeepSeek-V3 without experts, with the latent row that vLLM's CPU backend wants."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(
        **{"vocab_size": len(copied_tokenizer(tokenizer, folder)), "hidden_size": 128}
        | {"intermediate_size": 128, "num_hidden_layers": 2, "first_k_dense_replace": 2}
        | {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 128}
        | {"initializer_range": 0.08}
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def random_mxfp4(name, weight):
    """As `random_codes`, for gpt-oss's [experts, K, N]."""
    import torch

    count, k, n = weight.shape
    codes = torch.randint(16, (count, n, k // 32, 32))
    exponents = torch.randint(121, 123, codes.shape[:-1])
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([levels, -levels])[codes] * 2.0 ** (exponents[..., None] - 127)
    weight.copy_(values.flatten(2).mT)
    blocks = codes[..., ::2] | codes[..., 1::2] << 4
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": exponents.byte()}


def greedy_offline(model, prompts, tokens, workers):
    """Prints what `Server.greedy` gives. A server for gpt-oss would download a vocabulary."""
    from vllm import LLM, SamplingParams

    options = {"max_model_len": 1024, "max_num_batched_tokens": 256, "max_num_seqs": 8}
    llm = LLM(model, dtype="bfloat16", enforce_eager=True, tensor_parallel_size=workers, **options)
    sampling = SamplingParams(temperature=0, max_tokens=tokens, logprobs=5, ignore_eos=True)
    found = [
        [
            (f"token_id:{token}", {f"token_id:{k}": each.logprob for k, each in likeliest.items()})
            for token, likeliest in zip(text.token_ids, text.logprobs, strict=True)
        ]
        for (text,) in (each.outputs for each in llm.generate(prompts, sampling, use_tqdm=False))
    ]
    print(f"\nfound {json.dumps(found)}")
