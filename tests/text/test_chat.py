"""`tecore chat`, on models that say what the test wants."""

import io
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest
from small_models import write_model
from small_vocabularies import BYTES, ID, write_folder

import tecore
from tecore.cli import main

for package in "jinja2", "tokenizers":
    pytest.importorskip(package)

GREEDY = "--temperature", "0"


def saying(folder, text, then="<|im_end|>"):
    """Its reply is `text`, in which no byte may come twice."""
    tokens = [ID[BYTES[byte]] for byte in f"\n{text}".encode()]
    return str(write_model(folder, 0, says=[*tokens, ID[then]]))


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reaches the model."""
    seen, generate = [], tecore.Decoder.generate

    def noting(decoder, prompt, **options):
        seen.append(decoder.tokenizer.decode(prompt, skip_special=False))
        return generate(decoder, prompt, **options)

    monkeypatch.setattr(tecore.Decoder, "generate", noting)
    return seen


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_the_answer_goes_to_standard_output_and_its_speed_to_standard_error(tmp_path, capsys):
    model = saying(tmp_path, "Yes é🦙")
    assert main(["chat", model, "--prompt", "Hi", "--draft", model, *GREEDY]) == 0
    out, err = capsys.readouterr()
    assert out == "Yes é🦙\n"
    assert re.search(r"prompt: 21 tokens, .* tokens/s; reply: 10 tokens, .* tokens/s\]\n$", err)
    main(["chat", model, "--prompt", "Hi", "--max-tokens", "2", *GREEDY])
    out, err = capsys.readouterr()
    assert (out, "cut off" in err) == ("Ye\n", True)


@pytest.mark.parametrize("data", [b"a\nb", b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n"])
def test_a_pipe_is_one_message(tmp_path, monkeypatch, prompts, data):
    pipe(monkeypatch, data)
    assert main(["chat", saying(tmp_path, "Yes"), "--system", "S", *GREEDY]) == 0
    turns = "system\nS<|im_end|>\n", "user\na\nb<|im_end|>\n", "assistant\n"
    assert prompts == ["".join(f"<|im_start|>{turn}" for turn in turns)]


def test_a_model_without_a_template_continues_the_text(tmp_path, capsys):
    model = saying(tmp_path, "Yes")
    write_folder(tmp_path, template=None)
    assert main(["chat", model, "--prompt", "Y", *GREEDY]) == 0
    assert capsys.readouterr().out == "es\n"


def test_neither_a_model_nor_its_template_can_control_the_terminal(tmp_path, capsys):
    model = saying(tmp_path, "\x1b[2J\x9b\r\x07\t")
    main(["chat", model, "--prompt", "Hi", *GREEDY])
    assert capsys.readouterr().out == "\\x1b[2J\\x9b\\x07\t\n"
    write_folder(tmp_path, "{{ raise_exception('\x1b[2J') }}")
    assert main(["chat", model, "--prompt", "Hi"]) == 1
    assert capsys.readouterr().err.endswith("failed: \\x1b[2J\n")


@pytest.mark.parametrize(
    ("flags", "data", "message"),
    [
        ([], b" \n", "the prompt is empty"),
        ([], b"caf\xe9", "not UTF-8"),
        ([], b"a" * (17 << 20), "over the limit"),
        (["--prompt", "caf\udce9"], b"", "not text in this locale"),
        (["--top-p", "7"], b"a", "top_p is 7.0"),
        ([], b"a", "missing.gguf does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused(tmp_path, monkeypatch, capsys, flags, data, message):
    pipe(monkeypatch, data)
    assert main(["chat", str(tmp_path / "missing.gguf"), *flags]) == 1
    assert message in capsys.readouterr().err


def test_in_a_terminal_ctrl_c_stops_the_reply_and_the_chat_goes_on(tmp_path):
    model = saying(tmp_path, "xy", then="x")  # and so on for ever
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tecore", "chat", model, "--max-tokens", "999999", *GREEDY]
    chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)

    def read_until(ending):
        seen = b""
        while ending not in seen:
            assert select.select([ours], [], [], 300)[0], seen
            seen += os.read(ours, 1)
        return seen.decode()

    try:
        read_until(b"> ")
        for message, unread in (b"Hi\n", "21"), (b"Again\n", "2[67]"):
            os.write(ours, message)
            read_until(b"xyxy")
            chat.send_signal(signal.SIGINT)
            assert re.search(f"prompt: {unread} tokens", read_until(b"> "))
        os.write(ours, b"\x04")
        assert chat.wait(300) == 0
    finally:
        chat.kill()
        os.close(ours)
