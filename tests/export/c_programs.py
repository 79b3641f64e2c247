"""Compiling programs against a header in a folder."""

from pathlib import Path

import emulators
from processes import run

STRICT = "-O1", "-Wall", "-Wextra", "-pedantic", "-Werror"
C, CXX = ("cc", "-std=c99"), ("c++", "-std=c++11", "-x", "c++")


def arm_compiler():
    return emulators.require("aarch64-linux-gnu-gcc"), "-std=c99"


def on_arm(cpu, program, **options):
    libc = run([arm_compiler()[0], "-print-file-name=libc.so.6"]).stdout.strip()
    root = Path(libc).resolve().parent.parent
    return run([emulators.require("qemu-aarch64"), "-cpu", cpu, "-L", root, program], **options)


def compiled(compiler, source, folder, *more):
    if isinstance(source, str):
        (folder / "main.c").write_text(source)
        source = folder / "main.c"
    run([*compiler, *STRICT, source, f"-I{folder}", "-o", folder / "main", *more])
    return folder / "main"


def linked(compiler, source, folder):
    return compiled(compiler, source, folder, f"-L{folder}", "-lkernels", "-Wl,-rpath,$ORIGIN")
