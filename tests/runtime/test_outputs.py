"""A command replaces only a regular file that it could have written."""

import os
import shutil
import socket
import stat
from pathlib import Path

import pytest

from tecore.cli import main
from tecore.runtime import outputs

NOTE = outputs.Kind("a note", outputs.starting_with(b"note"))
COMMANDS = [
    "build --op rms_norm -o {}",
    "build --op rms_norm -o fresh.so --header {}",
    "pack absent.so absent.gguf -o {}",
    "tune --op rms_norm --log {}",
    "tune --report {}",
    "bench --chart {}",
    "bench --report {}",
]


def link_to_text(path):
    Path("text").write_text("written by `tecore build --header`, # tecore report, tecoreM\0")
    path.symlink_to("text")


def bound_socket(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path.name)


OTHERS = {
    "pipe": os.mkfifo,
    "socket": bound_socket,
    "folder": os.mkdir,
    "executable": lambda path: shutil.copy(shutil.which("true"), path),
    "link to text": link_to_text,
    "drawing": lambda path: path.write_text('<svg xmlns="http://www.w3.org/2000/svg" width="900">'),
}


def state_of(folder):
    return {
        each: (each.lstat()[:2], each.is_file() and each.read_bytes()) for each in folder.iterdir()
    }


@pytest.mark.parametrize("make", OTHERS.values(), ids=OTHERS)
@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_replaces_what_it_could_not_have_written(
    command, make, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    make(Path("out.so"))
    before = state_of(tmp_path)
    try:
        status = main(command.format("out.so").split())
    except SystemExit as stop:
        status = stop.code
    assert status in (1, 2)
    complaint = capsys.readouterr().err
    assert "out.so is " in complaint or "out.so exists and is not" in complaint
    assert state_of(tmp_path) == before


def test_its_own_file_is_replaced_behind_a_link_and_keeps_its_permissions(tmp_path):
    link, file = tmp_path / "link", tmp_path / "new" / "file"
    link.symlink_to(file)
    outputs.write(link, NOTE, b"note 1")
    file.chmod(0o600)
    outputs.write(link, NOTE, iter([b"note", b" 2"]))
    assert (link.is_symlink(), file.read_bytes()) == (True, b"note 2")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_a_failure_midway_leaves_the_old_file(tmp_path):
    def content():
        yield b"note 2"
        raise KeyboardInterrupt

    outputs.write(tmp_path / "file", NOTE, b"note 1")
    with pytest.raises(KeyboardInterrupt):
        outputs.write(tmp_path / "file", NOTE, content())
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"note 1"]


def test_a_circle_of_links_is_refused(tmp_path):
    (tmp_path / "link").symlink_to("link")
    with pytest.raises(OSError, match="symbolic links"):
        outputs.write(tmp_path / "link", NOTE, b"note")
    assert (tmp_path / "link").is_symlink()
