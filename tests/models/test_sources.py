"""Knowing a file by its first bytes, reading safetensors, and asking a stand-in for the Hub."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import pytest
from fuzzing import with_one_oddity
from safetensors.numpy import save

from tecore.models import read_model
from tecore.models.checkpoints import open_checkpoint
from tecore.models.checkpoints.safetensors_files import read_safetensors
from tecore.models.presets import PRESET_CONFIGS
from tecore.models.sources import locate

DATA = Path(__file__).parent / "data"
SAFETENSORS = DATA / "gptq-4" / "model.safetensors"


@pytest.mark.parametrize("name", ["sha256-0123abcd", "model.bin", "config.json"])
def test_gguf_under_any_name(name, tmp_path):
    copy = shutil.copy(DATA / "llama.gguf", tmp_path / name)
    assert read_model(copy).linears == read_model(DATA / "llama.gguf").linears


@pytest.mark.parametrize("name", ["model.gguf", "model"])
@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04", "PyTorch checkpoint"),
        (b"tjgg\x03\0\0\0", "GGML file"),
        (b"\x7fELF", "library"),
        (SAFETENSORS.read_bytes()[:99], "safetensors file: name the model's folder"),
        ((DATA / "lora.gguf").read_bytes(), "not a language model, but an adapter"),
        (b"GGUF\3\0\0\0" + bytes(16), "holds no tensors"),
    ],
    ids=range(8),
)
def test_what_is_no_model_is_named(name, start, message, tmp_path):
    (tmp_path / name).write_bytes(start)
    with pytest.raises(ValueError, match=message):
        open_checkpoint(locate(tmp_path / name))


def test_a_folder_of_gguf_files_lists_them(tmp_path):
    (tmp_path / "small.gguf").touch()
    with pytest.raises(FileNotFoundError, match=r"name it: small\.gguf"):
        locate(tmp_path)


def test_a_clone_without_git_lfs(tmp_path):
    shutil.copy(DATA / "gptq-4" / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"model\.safetensors is not .* Git LFS pointer"):
        open_checkpoint(locate(tmp_path))


def test_safetensors_are_read_as_their_library_reads_them():
    theirs = pytest.importorskip("safetensors.numpy").load_file(SAFETENSORS)
    np.testing.assert_equal(read_safetensors(SAFETENSORS), theirs)


def test_a_damaged_safetensors_header_is_refused_or_harmless(tmp_path):
    whole, rng, refused = SAFETENSORS.read_bytes(), random.Random(0), 0
    size = int.from_bytes(whole[:8], "little")
    for _ in range(300):
        header = json.dumps(with_one_oddity(rng, json.loads(whole[8 : 8 + size]))).encode()
        (tmp_path / "m").write_bytes(len(header).to_bytes(8, "little") + header + whole[8 + size :])
        try:
            read_safetensors(tmp_path / "m")
        except ValueError as error:
            assert str(error).startswith("m is cut off or damaged"), error
            refused += 1
    assert refused > 250


def python(code, **environment):
    command = sys.executable, "-c", code
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_too_little_memory_is_a_memory_error(tmp_path):
    entry = {"dtype": "U8", "shape": [1 << 30], "data_offsets": [0, 1 << 30]}
    header = json.dumps({"big": entry}).encode()
    with open(tmp_path / "m", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + (1 << 30))
    code = f"""
import pathlib, resource
from tecore.models.checkpoints.safetensors_files import Tensors
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), resource.RLIM_INFINITY))
try:
    Tensors([pathlib.Path({str(tmp_path / "m")!r})]).read("big")
except MemoryError as error:
    print(error)
"""
    assert python(code) == ["there is no room in memory to map m"]


FILES = [
    "README.md",
    "mmproj-m-F16.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-IQ4_K_M.gguf",
    "m-q4_k_m.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
]
FLOATS = {
    "config.json": json.dumps(PRESET_CONFIGS["smollm2-135m"]).encode(),  # which names no dtype
    "model.safetensors": save({"matrix": np.ones(9, "f2"), "norm": np.ones(3, "f4")}),
}


class Hub(BaseHTTPRequestHandler):
    """The repository org/m, each of whose files is the same model, and org/floats."""

    def answer(self):
        path, status, body = urlparse(self.path).path, 200, b""
        if path.startswith("/api/models/org/m/tree/"):
            entries = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in FILES]
            body = json.dumps(entries).encode()
        elif path.startswith("/org/m/resolve/") and path.split("/", 5)[5] in FILES:
            body = (DATA / "llama.gguf").read_bytes()
        elif path.startswith("/org/floats/resolve/") and (name := Path(path).name) in FLOATS:
            body = FLOATS[name]
        else:
            status = 404
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{len(body)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


def online_and_offline(code, tmp_path):
    """The lines that it prints beside the stand-in, and then with only what it downloaded."""
    pytest.importorskip("huggingface_hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        hub |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN": ""}
        try:
            return [python(code, **hub, HF_HUB_OFFLINE=flag) for flag in "01"]
        finally:
            server.shutdown()


def test_a_repositorys_kernels_are_for_the_dtype_of_its_weights(tmp_path):
    code = """
from tecore.models.decoder import network_of
from tecore.models.sources import locate
print(*{matrix.format for each in network_of("org/floats").weights for matrix in each.matrices})
locate("org/floats").file("model.safetensors")
"""
    assert online_and_offline(code, tmp_path) == [["float16"]] * 2


def test_a_repository_and_a_tag(tmp_path):
    code = """
from tecore.models import read_model
from tecore.models.sources import locate
print(read_model("org/m:Q4_K_M").num_layers)
for name in "hf:org/m:F16", "org/m:q8_0", "org/m:Q4_K", "org/other:F16":
    try:
        print(locate(name).main)
    except ValueError as error:
        print(str(error).splitlines()[0])
"""
    online, offline = online_and_offline(code, tmp_path)
    assert online[:3] == ["2", "m-F16.gguf", FILES[-1]]
    assert "no GGUF file of type Q4_K" in online[3] and "m-q4_k_m.gguf" in online[3]
    assert "cannot get the list of files of 'org/other:F16'" in online[4]
    assert offline[0] == "2"  # from the file that was downloaded
