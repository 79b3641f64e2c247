"""What this machine's processor is, and how much of it the process may use."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

_ARCHES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}

_EAX, _EBX, _ECX, _EDX = range(4)
# glibc's own numbering of the CPUID leaves 1, 7, 0x80000001 and 7.1, from <sys/platform/x86.h>.
_LEAF_1, _LEAF_7, _LEAF_EXT, _LEAF_7_1 = 0, 1, 2, 6

# For each feature, the flags that it needs: the name in /proc/cpuinfo -> (leaf, register, bit).
_X86_V3 = {
    "pni": (_LEAF_1, _ECX, 0),
    "ssse3": (_LEAF_1, _ECX, 9),
    "fma": (_LEAF_1, _ECX, 12),
    "sse4_1": (_LEAF_1, _ECX, 19),
    "sse4_2": (_LEAF_1, _ECX, 20),
    "movbe": (_LEAF_1, _ECX, 22),
    "popcnt": (_LEAF_1, _ECX, 23),
    "avx": (_LEAF_1, _ECX, 28),
    "f16c": (_LEAF_1, _ECX, 29),
    "bmi1": (_LEAF_7, _EBX, 3),
    "avx2": (_LEAF_7, _EBX, 5),
    "bmi2": (_LEAF_7, _EBX, 8),
    "abm": (_LEAF_EXT, _ECX, 5),
}
_X86_V4 = _X86_V3 | {
    "avx512f": (_LEAF_7, _EBX, 16),
    "avx512dq": (_LEAF_7, _EBX, 17),
    "avx512cd": (_LEAF_7, _EBX, 28),
    "avx512bw": (_LEAF_7, _EBX, 30),
    "avx512vl": (_LEAF_7, _EBX, 31),
}
_X86_VNNI = _X86_V4 | {"avx512_vnni": (_LEAF_7, _ECX, 11)}
_X86_NEEDS = {
    "avx2": _X86_V3,
    "avxvnni": _X86_V3 | {"avx_vnni": (_LEAF_7_1, _EAX, 4)},
    "avx512": _X86_V4,
    "avx512vnni": _X86_VNNI,
    "avx512bf16": _X86_VNNI | {"avx512_bf16": (_LEAF_7_1, _EAX, 5)},
    "amx": {
        "amx_bf16": (_LEAF_7, _EDX, 22),
        "amx_tile": (_LEAF_7, _EDX, 24),
        "amx_int8": (_LEAF_7, _EDX, 25),
    },
}

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ESCAPE = re.compile(r"\\([0-7]{3})")  # mountinfo writes a space as \040

# Arm's /proc/cpuinfo has no model name, only the implementer and part fields of MIDR_EL1.
_ARM_PARTS = {
    ("0x41", "0xd08"): "Arm Cortex-A72",
    ("0x41", "0xd0b"): "Arm Cortex-A76",
    ("0x41", "0xd0c"): "Arm Neoverse N1",
    ("0x41", "0xd40"): "Arm Neoverse V1",
    ("0x41", "0xd49"): "Arm Neoverse N2",
    ("0x41", "0xd4f"): "Arm Neoverse V2",
    ("0x41", "0xd84"): "Arm Neoverse V3",
    ("0x41", "0xd8e"): "Arm Neoverse N3",
}


def host_arch() -> str:
    """Return "x86_64" or "aarch64"."""
    machine = os.uname().machine
    if machine not in _ARCHES:
        raise RuntimeError(f"tecore runs on x86-64 and AArch64; this machine is {machine}")
    return _ARCHES[machine]


def host_features() -> frozenset[str]:
    """The target features that both the processor and the operating system support."""
    return _detect() - {"amx"}


def has_amx() -> bool:
    """Whether the processor has Intel's matrix tiles, with their bfloat16 and int8 products."""
    return "amx" in _detect()


@functools.cache
def cpu_name() -> str:
    """A name for people to read. Nothing is decided by it."""
    info = _cpuinfo()
    if host_arch() == "x86_64":
        return " ".join(info.get("model name", "x86-64 CPU").split())
    if "CPU part" not in info:
        return "AArch64 CPU"
    implementer, part = info.get("CPU implementer", "unknown"), info["CPU part"]
    unlisted = f"AArch64 CPU (implementer {implementer}, part {part})"
    return _ARM_PARTS.get((implementer, part), unlisted)


def usable_cores() -> int:
    """How many threads can run at once, given the affinity mask and any cgroup CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # A fractional quota rounds down: a throttled thread would hold up every barrier.
    return max(1, int(min([cores or 1, *_cgroup_quotas()])))


@functools.cache
def _detect() -> frozenset[str]:
    # /proc/cpuinfo comes last: under user-mode emulation it describes the wrong processor.
    libc = ctypes.CDLL(None)
    if host_arch() == "x86_64":
        if hasattr(libc, "__x86_get_cpuid_feature_leaf"):  # glibc 2.33 and later
            return _x86_features(_glibc_flags(libc))
        return _x86_features(set(_cpuinfo().get("flags", "").split()))
    if not hasattr(libc, "getauxval"):
        return frozenset()
    libc.getauxval.argtypes = [ctypes.c_ulong]
    libc.getauxval.restype = ctypes.c_ulong
    return _arm_features(libc.getauxval(_AT_HWCAP), libc.getauxval(_AT_HWCAP2))


def _glibc_flags(libc: ctypes.CDLL) -> set[str]:
    get_leaf = libc["__x86_get_cpuid_feature_leaf"]
    get_leaf.argtypes = [ctypes.c_uint]
    # Four registers as CPUID gave them, then the same four less what the OS has not enabled.
    get_leaf.restype = ctypes.POINTER(ctypes.c_uint * 8)
    places = {flag: place for needs in _X86_NEEDS.values() for flag, place in needs.items()}
    return {
        flag
        for flag, (leaf, register, bit) in places.items()
        if get_leaf(leaf).contents[4 + register] >> bit & 1
    }


def _x86_features(flags: set[str]) -> frozenset[str]:
    return frozenset(name for name, needs in _X86_NEEDS.items() if flags.issuperset(needs))


def _arm_features(hwcap: int, hwcap2: int) -> frozenset[str]:
    if not hwcap >> 20 & hwcap >> 8 & 1:  # every Arm target above plain NEON uses SDOT and LSE
        return frozenset()
    bits = {"i8mm": 13, "bf16": 14}
    return frozenset({"dotprod"} | {name for name, bit in bits.items() if hwcap2 >> bit & 1})


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _cpuinfo() -> dict[str, str]:
    """The fields of the first processor in /proc/cpuinfo."""
    lines = _read("/proc/cpuinfo").partition("\n\n")[0].splitlines()
    fields = (line.partition(":") for line in lines)
    return {key.strip(): value.strip() for key, _, value in fields}


def _cgroup_mounts(mountinfo: str) -> Iterator[tuple[bool, str, str]]:
    """Of each that may hold a CPU quota: whether it is of version 2, its root, and its place."""
    for line in _read(mountinfo).splitlines():
        fields, _, source = (part.split(" ") for part in line.partition(" - "))
        if source[0] == "cgroup2" or (source[0] == "cgroup" and "cpu" in source[-1].split(",")):
            root, point = (_ESCAPE.sub(lambda code: chr(int(code[1], 8)), x) for x in fields[3:5])
            yield source[0] == "cgroup2", root, point


def _cgroup_quotas(
    membership: str = "/proc/self/cgroup", mountinfo: str = "/proc/self/mountinfo"
) -> Iterator[float]:
    """Yield, in cores, each quota on this process's cgroup and on its ancestors."""
    groups = {}  # by whether it is of version 2
    for line in _read(membership).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            groups[not controllers] = PurePosixPath(group)
    for is_version_2, root, point in _cgroup_mounts(mountinfo):
        # A container's mount shows only its own part of the hierarchy.
        if is_version_2 not in groups or not groups[is_version_2].is_relative_to(root):
            continue
        within = groups[is_version_2].relative_to(root)
        files = ["cpu.max"] if is_version_2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        for folder in within, *within.parents:
            words = " ".join(_read(f"{point}/{folder}/{file}") for file in files).split()
            # "max" (version 2) and "-1" (version 1) mean that there is no quota.
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                yield int(words[0]) / int(words[1])
