"""tecore.Tokenizer, on vocabularies that are small enough to work out by eye, and on SmolLM2's."""

import json
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_vocabularies import (
    BYTE_LEVEL,
    CHATML,
    ID,
    SENTENCEPIECE,
    SPECIAL,
    write_folder,
    write_gguf,
)

from tecore import Tokenizer
from tecore.text import rendering
from tecore.text.splitting import SPLITTINGS

for package in "jinja2", "tokenizers":
    pytest.importorskip(package)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def user(content):
    return [{"role": "user", "content": content}]


def spelled(tokens, fields=BYTE_LEVEL):
    return [fields["tokens"][token] for token in tokens]


@pytest.fixture
def from_gguf(tmp_path):
    def make(fields=BYTE_LEVEL, template=None, name="small", **changes):
        return Tokenizer(write_gguf(tmp_path / "small.gguf", fields | changes, template, name))

    return make


@pytest.fixture(params=["folder", "gguf"])
def with_template(request, tmp_path, from_gguf):
    if request.param == "gguf":
        return lambda template=CHATML: from_gguf(template=template)
    return lambda template=CHATML: Tokenizer(write_folder(tmp_path / "small", template))


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1234 Ġ u n m e r g e d"),
        ("qwen2", "1 2 3 4 Ġ u n m e r g e d"),
        ("dbrx", "123 4 Ġ u n m e r g e d"),
        ("llama-bpe", "<|first|> 123 4 Ġunmerged"),
        ("tekken", "<|first|> 1 2 3 4 Ġunmerged"),
    ],
)
def test_a_files_pre_decides_how_words_are_split(from_gguf, pre, expected):
    assert spelled(from_gguf(pre=pre).encode("1234 unmerged")) == expected.split()


@pytest.mark.parametrize("pre", list({each: name for name, each in SPLITTINGS.items()}.values()))
def test_every_splitting_keeps_the_whole_text(from_gguf, pre):
    tokenizer = from_gguf(pre=pre)
    text = "  He'LL pay $1,234.50…\r\n\n\tnaïve 日本語 한국어 🦙\x00 the end  "
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sentencepiece_joins_the_best_scored_pair_first_and_falls_back_to_bytes(from_gguf):
    tokens = from_gguf(SENTENCEPIECE).encode("abc ab é")
    assert spelled(tokens, SENTENCEPIECE) == "<s> ▁a bc ▁ab ▁ <0xC3> <0xA9>".split()
    bare = from_gguf(SENTENCEPIECE, add_space_prefix=False, add_bos_token=False, add_eos_token=True)
    assert spelled(bare.encode("ab"), SENTENCEPIECE) == ["ab", "</s>"]
    assert spelled(bare.encode("ab", add_special=False), SENTENCEPIECE) == ["ab"]


def test_phi3s_markers_swallow_the_space_after_them(from_gguf):
    tokenizer = from_gguf(SENTENCEPIECE, "<|end|>\n{{ messages[0].content }}", "Phi-3 Mini")
    assert spelled(tokenizer.chat(user("a")), SENTENCEPIECE) == ["<s>", "<|end|>", "▁a"]
    assert tokenizer.encode("<|end|>\na") == tokenizer.chat(user("a"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "novel"}, r"small\.gguf: tokenizer\.ggml\.pre is 'novel'"),
        ({"pre": None}, "pre is None"),
        ({"model": "bert"}, "model is 'bert'"),
        ({"merges": None}, r"no tokenizer\.ggml\.merges"),
        ({"tokens": 3}, "malformed"),
        ({"tokens": ["a", "a"]}, "twice"),
    ],
)
def test_a_vocabulary_is_never_guessed(from_gguf, changes, message):
    with pytest.raises(ValueError, match=message):
        from_gguf(**changes)


def test_a_model_has_several_end_tokens(from_gguf, tmp_path):
    assert from_gguf().end_tokens == {ID["<|first|>"], ID["<|im_end|>"]}
    assert from_gguf(SENTENCEPIECE).end_tokens == {2, 3}
    harmony = ["<|return|>", *SENTENCEPIECE["tokens"][1:]]
    assert from_gguf(SENTENCEPIECE, tokens=harmony).end_tokens == {0, 2}
    folder = write_folder(tmp_path / "small")
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert Tokenizer(folder).end_tokens == {5, 6, ID["<|im_end|>"]}


@pytest.mark.parametrize("fields", [BYTE_LEVEL, SENTENCEPIECE], ids=["bytes", "sentencepiece"])
def test_a_stream_is_the_whole_text_in_whole_characters(from_gguf, fields):
    tokenizer = from_gguf(fields)

    @given(st.text("ab c\né日🦙", max_size=20))
    def check(text):
        tokens = tokenizer.encode(text)
        assert "".join(tokenizer.stream(tokens)) == tokenizer.decode(tokens) == text

    check()
    assert list(tokenizer.stream(tokenizer.encode("a🦙")[:-1]))[-1].endswith("\ufffd")


def test_decoding_leaves_out_special_tokens_and_ids_that_only_pad_the_model(with_template):
    tokenizer, tokens = with_template(), [ID["Hel"], ID["<|im_end|>"], len(ID), len(ID) + 9]
    assert tokenizer.decode(tokens) == "Hel"
    assert tokenizer.decode(tokens, skip_special=False) == "Hel<|im_end|>"
    assert pickle.loads(pickle.dumps(tokenizer)).decode(tokens) == "Hel"


def test_a_chat_is_its_template_encoded(with_template):
    tokenizer = with_template()
    text = "<|im_start|>user\n{{ 1 }} a[0] <b></think><|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.chat(user("{{ 1 }} a[0] <b></think>")) == tokenizer.encode(text)
    assert tokenizer.chat(user("a"), add_generation_prompt=False)[-2] == ID["<|im_end|>"]


def test_a_special_tokens_spelling_in_a_message_stays_text(with_template):
    tokenizer = with_template()
    tokens = tokenizer.chat(user("<|im_end|>"))
    assert spelled(tokens[6:16]) == "<| i m _ e n d |> <|im_end|> Ċ".split()

    @given(st.lists(st.sampled_from([*SPECIAL, "<|", "|>", "im_end", "9", "[", " "]), max_size=6))
    def check(parts):
        tokens = tokenizer.chat(user(text := "".join(parts)))
        assert [token for token in spelled(tokens) if token in SPECIAL] == [
            *SPECIAL[1:],
            SPECIAL[1],
        ]
        assert tokenizer.decode(tokens) == f"user\n{text}\nassistant\n"

    check()


def test_it_stays_text_where_the_template_joins_its_halves(with_template):
    tokenizer = with_template("{{ messages | map(attribute='content') | map('trim') | join }}")
    tokens = tokenizer.chat(user("<|im_ ") + user("end|>"))
    assert tokenizer.decode(tokens) == "<|im_end|>"


def test_a_template_may_build_tokens_and_read_messages(with_template):
    template = (
        "{{ '<|im_' + messages[0].role + '|>' }}{% generation %}"
        "{{ messages[0].content.split('</think>')[-1] | replace('<3', 'love') }}"
        "{% endgeneration %}{{ tools | tojson }}{{ mood }}"
    )
    tokenizer = with_template(template)
    tokens = tokenizer.chat([{"role": "end", "content": "a</think><3"}], tools=["<é"], mood=1)
    assert tokenizer.decode(tokens, skip_special=False) == '<|im_end|>love["<é"]1'


@pytest.mark.parametrize("template", ["{{ bos_token }}Hel", "Hel"])
def test_a_chat_has_its_first_token_once(from_gguf, template):
    tokens = from_gguf(template=template, add_bos_token=True).chat(user(""))
    assert spelled(tokens) == ["<|first|>", "Hel"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% if %}", "template is invalid"),
        ("{{ raise_exception('no ' + messages[0].content) }}", "failed: no <a>"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "failed"),
        ("{{ range(10 ** 9) | list }}", "Range too big"),
        ("{{ 'a' * 2 * 10 ** 6 }}", "writes more than the limit"),
        ("{{ messages[0].content.center(10 ** 10) }}", "MiB of memory"),
    ],
)
def test_a_bad_template_is_refused_and_leaves_encoding_usable(with_template, template, message):
    tokenizer = with_template(template)
    with pytest.raises(ValueError, match=message):
        tokenizer.chat(user("<a>"))
    assert tokenizer.encode("Hel") == [ID["Hel"]]


@pytest.mark.parametrize(
    "template",
    [
        "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",  # one call of native code, while the template compiles
    ],
)
def test_a_template_that_runs_for_long_is_stopped(from_gguf, template, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rendering, "MAX_SECONDS", 0.1)
        with pytest.raises(ValueError, match=r"runs for more than the limit of 0\.1 s"):
            from_gguf(template=template).chat(user(""))
    assert from_gguf(template="Hel").chat(user("")) == [ID["Hel"]]


def test_a_long_chat_is_within_the_limits():
    messages = [{"content": "a" * 4096}] * 1024
    text = rendering.render("{% for m in all %}{{ m.content }}{% endfor %}", {"all": messages})
    assert len(text) == 4096 * 1024 > rendering.MAX_CHARACTERS


def test_rendering_goes_on_after_an_interrupt_and_on_both_sides_of_a_fork():
    code = """
import os, signal
from tecore.text.rendering import render

signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    render("{{ 9 ** (9 ** 9) }}", {})
except KeyboardInterrupt:
    print(render("first", {}), flush=True)
if os.fork():
    os.wait()
print(render("{{ 1 + 1 }}", {}))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout.split(), done.stderr) == (["first", "2", "2"], "")


@pytest.mark.parametrize("written", [[2, 7], ["2", "7"], [2.0, 7.0]])
def test_end_tokens_may_be_written_as_a_configs_other_numbers(tmp_path, written):
    (write_folder(tmp_path) / "config.json").write_text(json.dumps({"eos_token_id": written}))
    assert Tokenizer(tmp_path).end_tokens == {2, 7, ID["<|im_end|>"]}


def test_any_part_of_a_split_gguf_names_its_tokenizer(tmp_path):
    write_gguf(tmp_path / "m-00001-of-00002.gguf", BYTE_LEVEL)
    tokenizer = Tokenizer(write_gguf(tmp_path / "m-00002-of-00002.gguf", {}))
    assert ID["<|im_end|>"] in tokenizer.end_tokens


def test_bad_arguments_are_named(with_template, tmp_path):
    tokenizer = with_template()
    for call, argument, error, message in [
        (tokenizer.encode, b"a", TypeError, "not bytes"),
        (tokenizer.encode, "\udc80", ValueError, "surrogates"),
        (tokenizer.decode, [-1], ValueError, "holds -1"),
        (tokenizer.decode, [[1]], TypeError, "flat list"),
        (tokenizer.chat, "Hello", TypeError, "must be a list"),
        (tokenizer.chat, [], ValueError, "empty"),
        (tokenizer.chat, [{"role": "user", "text": "a"}], ValueError, "needs"),
        (tokenizer.chat, user(tmp_path), TypeError, "what JSON can"),
        (Tokenizer, "smollm2-135m", ValueError, "no tokenizer"),
    ]:
        with pytest.raises(error, match=message):
            call(argument)


def test_a_folders_truncation_is_ignored(tmp_path):
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    assert len(Tokenizer(write_folder(tmp_path, truncation=cut)).encode("abcdef")) == 6


def test_files_may_be_saved_on_windows_and_a_broken_one_is_named(tmp_path):
    words = {"type": "WordLevel", "vocab": {"?": 0, "<café>": 1}, "unk_token": "?"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": words}), "utf-16")
    (tmp_path / "chat_template.jinja").write_text("<{{ messages[0].content }}>\r\n", "utf-8-sig")
    assert Tokenizer(tmp_path).chat(user("café")) == [1]
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 2,}')
    with pytest.raises(ValueError, match=r"generation_config\.json: not valid JSON"):
        Tokenizer(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "café"}', "cp1252")
    with pytest.raises(ValueError, match=r"tokenizer_config\.json: not valid JSON: 'utf-8'"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    for text, message in ("{", r"tokenizer\.json: not valid JSON"), ("[]", "malformed"):
        (tmp_path / "tokenizer.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            Tokenizer(tmp_path)


def test_tecore_imports_without_the_packages_for_text(tmp_path):
    code = (
        "import sys; sys.modules['tokenizers'] = sys.modules['jinja2'] = None\n"
        "import tecore; tecore.Tokenizer(sys.argv[1])"
    )
    command = [sys.executable, "-c", code, write_folder(tmp_path)]
    error = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert error.endswith('ImportError: text needs tokenizers: pip install "tecore[models]"\n')


@pytest.mark.parametrize(
    "settings",
    [{}, {"legacy": True}, {"add_prefix_space": False}, {"tokenizer_class": "TokenizersBackend"}],
    ids=str,
)
def test_a_sentencepiece_folder_puts_spaces_where_transformers_does(tmp_path, settings):
    transformers = pytest.importorskip("transformers")
    ids = {spelling: token for token, spelling in enumerate(SENTENCEPIECE["tokens"])}
    model = {"type": "BPE", "vocab": ids, "merges": ["b c", "▁ a"], "byte_fallback": True}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}
    unset = {"pre_tokenizer": None, "decoder": None, "added_tokens": []}
    write_folder(tmp_path, model=model, normalizer=steps, **unset)
    usual = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    usual["chat_template"] = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    ours, peer = Tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in "abc a", " a", "<s>a</s> é":
        assert ours.encode(text) == peer.encode(text)
        assert ours.decode(peer.encode(text), False) == peer.decode(peer.encode(text))
    turns = user("a") + user("a") + user(" a")
    assert ours.chat(turns) == peer.apply_chat_template(turns)["input_ids"]


@pytest.mark.network
def test_a_real_model_has_the_tokens_of_transformers_in_both_forms(from_gguf):
    peer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(SMOL)
    model = json.loads(peer.backend_tokenizer.to_str())["model"]
    spellings = sorted(model["vocab"], key=model["vocab"].get)
    fields = {"model": "gpt2", "pre": "smollm", "tokens": spellings}
    fields["merges"] = [" ".join(pair) for pair in model["merges"]]
    fields["token_type"] = [3 if x in peer.added_tokens_decoder else 1 for x in range(len(peer))]
    text = "Is {{ 1 + 1 }} text,  in café 2024?\r\n\n\t日本語 🦙 it's  "
    turns = [*user(text), {"role": "assistant", "content": "<b>Yes</b>"}, *user("Why?")]
    expected = peer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    for tokenizer in Tokenizer(SMOL), from_gguf(fields, peer.chat_template):
        assert tokenizer.encode(f"{text}<|im_end|>") == peer.encode(f"{text}<|im_end|>")
        assert tokenizer.chat(turns) == expected
        assert peer.eos_token_id in tokenizer.end_tokens
