"""A wheel holds the whole compiler, and runs far from the checkout."""

import json
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from processes import REPOSITORY, run

import tecore

pytestmark = [pytest.mark.slow, pytest.mark.network]  # pip fetches setuptools

FOLDERS = "tecore", "schedules", "intrinsics", "tune_logs"
PIP = sys.executable, "-m", "pip", "--disable-pip-version-check"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, since setuptools leaves files behind, and reuses stale ones."""
    source = tmp_path_factory.mktemp("source")
    litter = shutil.ignore_patterns("__pycache__")
    for name in FOLDERS:
        shutil.copytree(REPOSITORY / name, source / name, symlinks=True, ignore=litter)
    for name in "pyproject.toml", "README.md":
        shutil.copy(REPOSITORY / name, source)
    run([*PIP, "wheel", "--no-deps", "--wheel-dir", source / "dist", source], PYTHONPATH=None)
    return next((source / "dist").iterdir())


def test_the_wheel_holds_every_file_under_one_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected = {
        f"tecore/{path.relative_to(REPOSITORY)}".replace("tecore/tecore/", "tecore/")
        for name in FOLDERS
        for path in (REPOSITORY / name).rglob("*")
        if path.suffix in (".py", ".ll", ".h", ".jsonl", ".typed")
    }
    assert held == expected


def installed(wheel, home):
    """A new environment that holds the wheel alone. Returns its Python and its site-packages."""
    run([sys.executable, "-m", "venv", "--without-pip", home])
    interpreter = home / "bin" / "python"
    run([*PIP, "--python", interpreter, "install", "--no-deps", wheel], PYTHONPATH=None)
    return interpreter, next(home.glob("lib/python*/site-packages"))


SERVE = """
import numpy as np, tecore
tecore.load("k.so")
rng = np.random.default_rng(0)
x, weight = rng.standard_normal((2, 256, 256), np.float32)
np.testing.assert_allclose(tecore.rms_norm(x), x / np.sqrt((x * x).mean(-1, keepdims=True)), 1e-4)
np.testing.assert_allclose(tecore.Linear(weight)(x), x.astype(float) @ weight.T, atol=1e-3)

blocks = np.tile(np.uint8([0, 0x3C, *[0x9A] * 16]), (3, 8))  # 1 x (16 twos, then 16 ones)
expected = x @ np.tile(np.repeat([2.0, 1.0], 16), (3, 8)).T
np.testing.assert_allclose(tecore.GroupedLinear.from_gguf(blocks, "Q4_0")(x), expected, atol=1)

q, k, v = x[:, :192].reshape(256, 3, 1, 64).swapaxes(0, 1)
cache = tecore.KVCache(8, 1, 64, 32, "float32")
cache.write(k, v, range(256))
out = cache.attend(q, cache.plan(1, [0, 256], [256], [list(range(8))]))
scores = np.tril(np.exp(q[:, 0].astype(float) @ k[:, 0].T / 8))
np.testing.assert_allclose(out[:, 0], scores / scores.sum(-1, keepdims=True) @ v[:, 0], atol=1e-4)
assert "tvm" not in open("/proc/self/maps").read()
tecore.silu_and_mul(x)
"""


def test_a_library_serves_with_numpy_and_ml_dtypes_alone(wheel, tmp_path):
    interpreter, packages = installed(wheel, tmp_path / "venv")
    for name in "numpy", "numpy.libs", "ml_dtypes":
        (packages / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    ops = "rms_norm", "linear", "grouped_linear/Q4_0", "attention"
    tecore.build(tmp_path / "k.so", ops=ops, dtype="float32", head_dim=64)
    away = {"cwd": tmp_path, "PYTHONPATH": None, "TECORE_CACHE_DIR": tmp_path / "cache"}
    away["XDG_DATA_HOME"] = tmp_path
    advice = "pip install apache-tvm=="
    assert advice in run([interpreter, "-c", SERVE], status=1, **away).stderr.splitlines()[-1]

    command = interpreter.with_name("tecore")
    for words in ["inspect", "k.so"], ["check", "k.so"], ["info"]:
        assert "traceback" not in run([command, *words], **away).stderr.lower()
    for words in ["build", "--op", "rms_norm"], ["show", "rms_norm"], ["tune", "--op", "rms_norm"]:
        assert advice in run([command, *words], status=1, **away).stderr


def test_the_wheel_compiles_and_benchmarks_outside_the_checkout(wheel, tmp_path):
    # It borrows this environment's packages, but not its hook for an editable tecore.
    interpreter, packages = installed(wheel, home := tmp_path / "venv")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    # A user's own module of this name must not matter.
    (tmp_path / "schedules.py").write_text("raise SystemExit('the wrong schedules')")
    away = {"cwd": tmp_path, "PYTHONPATH": None, "TECORE_CACHE_DIR": tmp_path / "cache"}
    where = run([interpreter, "-c", "import tecore; print(tecore.__file__)"], **away).stdout
    assert Path(where.strip()).is_relative_to(packages)
    arguments = "bench", "norm", "--tokens", "1", "--peers", "--json"
    results = json.loads(run([home / "bin" / "tecore", *arguments], **away).stdout)["results"]
    assert {row["status"] for row in results} == {"ok"}


def test_the_manuals_command_installs_what_the_wheel_allows():
    command = re.search(
        r"pip install (.*)\npip install --no-deps", (REPOSITORY / "docs/export.md").read_text()
    )[1]
    required = (REPOSITORY / "pyproject.toml").read_text()
    assert [each for each in command.split() if f"    {each},\n" not in required] == []
