"""The manual's links lead somewhere, and its command lines are ones that tecore takes."""

import argparse
import re
import shlex
from pathlib import Path

import pytest

from tecore import cli
from tecore.models.presets import PRESETS

REPOSITORY = Path(__file__).parents[1]
PAGES = [*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").glob("*.md")]
each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), name


@each_page
def test_command_lines_parse(page, monkeypatch, tmp_path):
    parse = argparse.ArgumentParser.parse_args

    def parse_only(parser, arguments):
        model = getattr(parse(parser, arguments), "model", None)
        assert model is None or model in PRESETS or re.search(r"[/:]|\.gguf$", model)
        return argparse.Namespace(run=lambda _: 0)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_only)
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^tecore (\w[^|\n]*)", page.read_text().replace("\\\n", ""), re.M):
        if line.split()[0] in cli._COMMANDS:
            assert cli.main(shlex.split(line, comments=True)) == 0
