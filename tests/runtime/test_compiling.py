"""Compiling in the background, and what Ctrl-C and a fork leave of it."""

import threading

import pytest
from processes import python

from tecore.compiler import jobs


@pytest.fixture
def one_core(monkeypatch):
    monkeypatch.setattr(jobs, "usable_cores", lambda: 1)


def test_the_job_that_is_awaited_goes_first(one_core):
    order, begun, go = [], threading.Event(), threading.Event()
    works = [lambda: (begun.set(), go.wait()), *(lambda n=n: order.append(n) or n for n in "abc")]
    with jobs.running(works) as started:
        begun.wait()
        started[3].wait, wait = lambda: (go.set(), wait()), started[3].wait
        assert started[3].result() == "c"
    assert order == list("cab")


def test_an_exception_cancels_the_rest_and_waits_for_nothing(one_core):
    order, begun, go = [], threading.Event(), threading.Event()
    works = [lambda: (begun.set(), go.wait(), 1 / 0), lambda: order.append("late")]
    with pytest.raises(KeyboardInterrupt), jobs.running(works) as started:
        begun.wait()
        raise KeyboardInterrupt
    go.set()
    with pytest.raises(ZeroDivisionError):
        started[0].result()
    started[1].wait()
    assert order == []
    started[1].result()
    assert order == ["late"]


def test_kernels_compile_beside_the_block_once_and_a_forked_child_does_not_hang(tmp_path):
    script = """
        from tecore.api import dispatch
        from tecore.catalog.spec import Spec

        with dispatch.compiling([Spec("rms_norm", "float32"), Spec("bandwidth_probe", "int8")]):
            if not (child := os.fork()):
                check_norm()
                os._exit(0)
            print(check_norm())
        assert os.waitpid(child, 0)[1] == 0
        os.environ["TECORE_DISABLE_JIT"] = "1"
        dispatch._jobs.clear()
        dispatch.kernel(Spec("bandwidth_probe", "int8"))
    """
    options = {"TECORE_CACHE_DIR": tmp_path, "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    first, second = (python(script, **options) for _ in range(2))
    assert (first.stdout, second.stdout, second.stderr) == ("compiled\n", "cache\n", "")
    assert "compiling for" in first.stderr
    assert "2/2" in first.stderr


def test_a_recording_ends_with_its_thread_and_with_ctrl_c():
    script = """
        import signal, threading
        from tecore.runtime import recording

        check_norm()
        begun, go = threading.Event(), threading.Event()
        threading.Thread(target=recording.record, args=[lambda: (begun.set(), go.wait())]).start()
        begun.wait()
        if not (child := os.fork()):
            origins = []
            heir = threading.Thread(target=lambda: origins.append(check_norm()))
            heir.start()
            heir.join()
            os._exit(not origins)
        go.set()
        assert os.waitpid(child, 0)[1] == 0

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for microseconds in range(1, 500):
            try:
                signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                while True:
                    recording.record(int)
            except KeyboardInterrupt:
                assert threading.get_ident() not in recording._recordings
        check_norm()
    """
    python(script)
