"""Finding OpenMP, and the record of the calling thread."""

from __future__ import annotations

from tvm import tirx

from tecore import ir
from tecore.compiler.support import records
from tecore.compiler.support.records import Member, Private, Team, acquire, record, release
from tecore.ir import Expr, Pointer
from tecore.runtime import abi
from tecore.runtime.abi import Host, Runtime

QUOTA = len(Host)  # a last word of a library's own host, for C: the cgroup's cores, or 0
_RTLD_NOW = 2
_MASK_BYTES = 1024  # of an affinity mask
_READ_WRITE, _PRIVATE_ANONYMOUS = 0x3, 0x22


def int32(value: Expr) -> Expr:
    return ir.as_expr(value).astype("int32")


def map_memory(size: Expr) -> Expr:
    """Fresh pages, or 0. malloc would reserve 64 MiB more for each thread that called it."""
    flags = map(int32, (_READ_WRITE, _PRIVATE_ANONYMOUS, -1))
    address = ir.wrapper("mmap", "int64", 0, size, *flags, 0)
    return ir.let(ir.select(address == -1, 0, address))


def unmap_memory(address: Expr, size: Expr) -> None:
    ir.wrapper("munmap", "int32", address, size)


def present_cpu() -> Expr:
    return ir.let(ir.index(ir.wrapper("sched_getcpu", "int32")))


def ask(host: Pointer, function: Host) -> Expr:
    return ir.let(ir.index(int32(ir.invoke(host[function]))))


def _find_openmp(host: Pointer) -> None:
    """Without Python, nobody fills the host in. The program's own OpenMP comes first."""

    def find(library: Expr, name: str) -> Expr:
        return ir.wrapper("dlsym", "int64", library, ir.text(name))

    library = ir.Cell(0)  # RTLD_DEFAULT
    with ir.when(find(0, "GOMP_parallel") == 0):
        library.set(ir.wrapper("dlopen", "int64", ir.text("libgomp.so.1"), int32(_RTLD_NOW)))
    for word, name in abi.OPENMP_FUNCTIONS.items():
        host[word] = find(library.get(), name)
    asked, text = ir.Cell(0), ir.wrapper("getenv", "int64", ir.text("OMP_NUM_THREADS"))
    with ir.when(text != 0):
        asked.set(ir.wrapper("atol", "int64", text))
    quota = ir.let(ir.select(host[QUOTA] > 0, host[QUOTA], records.MAX_MEMBERS))
    most = ir.select(asked.get() > 0, records.MAX_MEMBERS, quota)
    host[Host.THREAD_LIMIT] = tirx.min(most, records.MAX_MEMBERS)
    mask = ir.stack("uint8", _MASK_BYTES)
    known = ir.wrapper("sched_getaffinity", "int32", int32(0), _MASK_BYTES, mask.address) == 0
    cores = ir.index(ir.wrapper("__sched_cpucount", "int32", _MASK_BYTES, mask.address))
    host[Host.CORES] = ir.select(known, cores, 1)
    with ir.when(host[Host.GOMP_PARALLEL] != 0):  # which may have bound this thread to one core
        host[Host.CORES] = int32(ir.invoke(find(library.get(), "omp_get_num_procs")))
    with ir.otherwise():
        wanted = ir.select(asked.get() > 0, asked.get(), host[Host.CORES])
        host[Host.THREADS] = tirx.min(wanted, host[Host.THREAD_LIMIT])
    host[Host.CORES] = tirx.min(host[Host.CORES], quota)


def _set_up(address: Expr) -> None:
    runtime = record(address)
    with ir.when(ir.wrapper("tecore_take_next", "int64", (runtime + Private.CLAIMS).address) == 0):
        host = record(runtime[Private.HOST])
        with ir.when(host[Host.THREAD_LIMIT] == 0):
            _find_openmp(host)
        key, ending = (runtime + Private.KEY).address, runtime[Private.END_THREAD]
        status = ir.wrapper("pthread_key_create", "int32", key, ending)
        release(runtime, Private.READY, ir.select(status == 0, 1, -1))
    ready = ir.Cell(0)
    with ir.repeat_while(ready.live == 0):
        ready.set(acquire(runtime, Private.READY))
    with ir.when(ready.get() < 0):
        ir.fail()


def _be_ready(runtime: Pointer) -> None:
    with ir.when(acquire(runtime, Private.READY) != 1, rare=True):
        ir.subroutine(_set_up, runtime.address)


def current_address(runtime: Pointer) -> Expr:
    return ir.wrapper("pthread_getspecific", "int64", int32(runtime[Private.KEY]))


def become(runtime: Pointer, member: Expr) -> Expr:
    return ir.wrapper("pthread_setspecific", "int32", int32(runtime[Private.KEY]), member)


def _found_team(address: Expr) -> None:
    runtime, team = record(address), record(map_memory(records.TEAM_BYTES))
    with ir.when(team.base == 0):
        ir.fail()
    leader = records.member_of(team, 0)
    team[Team.RUNTIME], leader[Member.TEAM] = address, team.address
    with ir.when(become(runtime, leader.address) != 0):
        unmap_memory(team.address, records.TEAM_BYTES)
        ir.fail()


def current_member(runtime: Pointer) -> Pointer:
    """A thread that works for no other leads a team of its own. Fails for want of memory."""
    _be_ready(runtime)
    address = ir.Cell(current_address(runtime))
    with ir.when(address.get() == 0, rare=True):
        ir.subroutine(_found_team, runtime.address)
        address.set(current_address(runtime))
    return record(address.get())


def count(runtime: Pointer) -> Expr:
    """The size of team to ask for."""
    host = record(runtime[Private.HOST])
    threads = ir.Cell(host[Host.THREADS])
    with ir.when(threads.get() == 0):
        threads.set(tirx.min(ask(host, Host.OMP_MAX_THREADS), host[Host.THREAD_LIMIT]))
    return threads.get()


def define(module: ir.Module) -> None:
    with records.function(module, Runtime.THREADS, "runtime", "result") as (address, result):
        runtime = record(address)
        record(result)[0] = 1
        # Python's calls come to each library's own runtime, which then needs no key.
        with ir.when(record(runtime[Private.HOST])[Host.RUNTIME] == 0):
            _be_ready(runtime)
        record(result)[0] = count(runtime)
