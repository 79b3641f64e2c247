"""Small tokenizers, as folders and as GGUF files."""

import json

import gguf

BYTES = gguf.vocab.bytes_to_unicode()
MERGES = ["Ġ t", "h e", "Ġt he", "1 2", "12 3", "123 4", "< |", "| >", "e l", "H el", "Ċ Ċ"]
SPECIAL = ["<|first|>", "<|im_start|>", "<|im_end|>"]
WORDS = [*BYTES.values(), *(merge.replace(" ", "") for merge in MERGES), "Ġunmerged"]
SPELLINGS = [*WORDS, *SPECIAL, "</think>"]
ID = {spelling: token for token, spelling in enumerate(SPELLINGS)}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

BYTE_LEVEL = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": SPELLINGS,
    "token_type": [1] * len(WORDS) + [3] * len(SPECIAL) + [4],
    "merges": MERGES,
    "bos_token_id": ID["<|first|>"],
    "eos_token_id": ID["<|first|>"],
}

PIECES = ["bc", "ab", "▁a", "▁ab", "▁", "a", "b", "c"]  # best first
SENTENCEPIECE = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", "<|end|>", *PIECES, *(f"<0x{x:02X}>" for x in range(256))],
    "token_type": [2, 3, 3, 3] + [1] * len(PIECES) + [6] * 256,
    "scores": [0.0] * 4 + [-float(rank) for rank in range(len(PIECES))] + [0.0] * 256,
}


def write_gguf(path, fields, template=None, name="small"):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    if template:
        writer.add_chat_template(template)
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def write_folder(folder, template=CHATML, **pipeline):
    """BYTE_LEVEL's tokenizer."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    usual = {
        "version": "1.0",
        "added_tokens": [
            {"id": ID[each], "content": each, "special": each in SPECIAL, **flags}
            for each in SPELLINGS[len(WORDS) :]
        ],
        "pre_tokenizer": level,
        "model": {"type": "BPE", "vocab": {word: ID[word] for word in WORDS}, "merges": MERGES},
        "decoder": level,
    }
    settings = {"bos_token": "<|first|>", "eos_token": "<|im_end|>", "chat_template": template}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(usual | pipeline))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
