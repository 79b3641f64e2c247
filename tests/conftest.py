"""Test settings. TECORE_STRESS=N runs each property on N fresh examples (1 means 2000)."""

import os
import signal

# Tests run side by side on the same cores, where a thread that spins holds up the one it awaits.
# Both libraries read these when they load.
os.environ.setdefault("GOMP_SPINCOUNT", "300")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from support import guarded_zeros

import tecore
from tecore.runtime import arrays

# Tests see the shipped tuning records, but none of the developer's own.
os.environ["XDG_DATA_HOME"] = os.devnull
os.environ.pop("TECORE_TUNE_LOGS", None)

# A shell starts a background job with Ctrl-C ignored, which tested commands would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

_everything = bool(os.environ.get("TECORE_TEST_ALL"))
# No deadlines: the first call of a kernel compiles it.
settings.register_profile(
    "quick",
    # `make test` repeats the properties for each other target, more briefly.
    max_examples=12 if os.environ.get("TECORE_TEST_DTYPE") and not _everything else 30,
    derandomize=True,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # examples are small, and shrinking one takes minutes
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
_stress = int(os.environ.get("TECORE_STRESS") or 0)
settings.register_profile(
    "stress",
    settings.get_profile("quick"),
    max_examples=_stress if _stress > 1 else 2000,
    derandomize=False,  # --hypothesis-seed=N repeats a run
    print_blob=True,
)
settings.load_profile("stress" if _stress else "quick")

if _library := os.environ.get("TECORE_TEST_LIBRARY"):  # set by the tests of other targets
    tecore.load(_library)


def pytest_configure(config):
    config.addinivalue_line("markers", "large: too big to repeat for each target or under qemu")


def pytest_collection_modifyitems(items):
    """TECORE_TEST_DTYPE keeps one dtype's cases with the oddest head size, to try a target fast."""
    # The longest tests go first, so that no worker is left alone with them at the end.
    items.sort(key=lambda item: item.path.name != "test_other_targets.py")
    for item in items:  # hypothesis marks a test that is a property, but not one that holds some
        if "given" in item.function.__code__.co_names:
            item.add_marker("hypothesis")
    if dtype := os.environ.get("TECORE_TEST_DTYPE"):

        def wanted(item):
            given = getattr(getattr(item, "callspec", None), "params", {})
            if item.path.name == "test_bfmmla.py":
                return dtype == "bfloat16"
            same = "dtype" in given and np.dtype(given["dtype"]).name == dtype
            return (
                same and given.get("dim", 40) in (40, 72, 80) and given.get("backend") != "onednn"
            )

        items[:] = filter(wanted, items)


def _required_in_ci(report):
    """In CI a missing package is a failure. The emulated Python has only what tecore needs."""
    missing = report.skipped and "could not import" in str(report.longrepr)
    if missing and os.environ.get("CI") and not _library:
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _required_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _required_in_ci((yield))


@pytest.fixture(autouse=True)
def _guard_own_buffers(request, monkeypatch):
    """In a property, packed weights, caches and a step's buffers end at a guard page too."""
    if request.node.get_closest_marker("hypothesis"):
        monkeypatch.setattr(arrays, "aligned_zeros", guarded_zeros)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
