"""The probe that lets kernels read tensors without Python."""

import pytest
import torch

import tecore
from tecore.runtime import kernel, layouts


@pytest.fixture
def probes(monkeypatch):
    """As in a new process. Nothing is lent, since the record would not outlive the test."""
    calls, probe = [], layouts.torch_record
    monkeypatch.setattr(kernel, "_torch_records", [])
    monkeypatch.setattr(kernel.host, "lend", lambda *_: None)
    monkeypatch.setattr(layouts, "torch_record", lambda module: calls.append(1) or probe(module))
    return calls


def slow_call():
    tecore.rms_norm(torch.ones(64, 2).T, torch.ones(64), 1e-6)


def test_an_unknown_torch_is_probed_once(probes, monkeypatch):
    slow_call()
    probes.clear()
    kernel._torch_records.clear()
    monkeypatch.setitem(layouts._TORCH_SYMBOLS, layouts.Torch.BUMP_VERSION, "no_such_symbol")
    slow_call()
    slow_call()
    assert (probes, kernel._torch_records) == ([1], [None])


def probing(x):
    kernel._meet_torch()
    return x.sum()


def under_fake_tensors(x):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        probing(x)


@pytest.mark.parametrize(
    "traced",
    [under_fake_tensors, torch.compile(probing, backend="eager"), torch.func.grad(probing)],
    ids=["fake tensors", "dynamo", "functorch"],
)
def test_a_probe_under_tracing_spoils_nothing(traced, probes):
    traced(torch.ones(1))
    kernel._meet_torch()
    assert kernel._torch_records[0].tolist() == layouts.torch_record(torch).tolist()


def test_a_probe_inside_an_op_succeeds(probes):
    with torch._C._AutoDispatchBelowADInplaceOrView():
        kernel._meet_torch()
    assert kernel._torch_records[0].tolist() == layouts.torch_record(torch).tolist()
