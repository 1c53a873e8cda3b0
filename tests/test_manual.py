"""The manual's examples run as written, and its relative links resolve."""

import doctest
import os
import re
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from refkern import cli
from tests.support import FAILURES, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_commands(page):
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
    commands = [shlex.split(line, comments=True) for line in re.split("\n|&&", blocks)]
    return [line for line in commands if line[:1] == ["refkern"] or line[-1:] == ["conv/repro.py"]]


@pytest.fixture
def checkout_directory(tmp_path, monkeypatch):
    """A directory that looks like a checkout, for the files that examples write."""
    for name in "examples", "golden", "tests":
        os.symlink(ROOT / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if find_commands(page)], ids=lambda page: page.name)
def test_documented_commands_succeed(page, checkout_directory):
    for program, *arguments in find_commands(page):
        module = ["-m", "refkern"] if program == "refkern" else []
        process = subprocess.run([sys.executable, *module, *arguments], capture_output=True, text=True)
        shows_a_failure = any("tests/failures" in argument for argument in arguments)
        assert process.returncode in ((0, 1) if shows_a_failure else (0,)), (arguments, process.stderr)
        assert process.stdout


def read_transcripts(page):
    """By section title, each command of the `console` blocks and the output that is shown for it."""
    transcripts = {}
    for section in page.read_text().split("\n## ")[1:]:
        blocks = "".join(re.findall(r"^```console\n(.*?)^```", section, re.MULTILINE | re.DOTALL))
        transcripts[section.partition("\n")[0]] = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", blocks, re.MULTILINE)
    return transcripts


def build_line_pattern(line):
    """`...` matches any text. Fractions and percentages may differ, since they depend on the converter's version."""
    parts = re.split(r"(\.\.\.|\d+\.\d+|\d+(?=%))", line)
    return "".join(re.escape(x) if i % 2 == 0 else ".*" if x == "..." else r"[\d.]+" for i, x in enumerate(parts))


def assert_output_has_lines(output, expected):
    lines = filter(None, expected.splitlines())
    assert [line for line in lines if not re.search(f"^{build_line_pattern(line)}$", output, re.MULTILINE)] == [], (
        output
    )


def run_shell_command(command):
    functions = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; refkern() {{ python -m refkern "$@"; }}'
    return subprocess.run(f"{functions}\n{command}", shell=True, capture_output=True, text=True)


WALKTHROUGHS = read_transcripts(ROOT / "docs" / "walkthroughs.md")


@pytest.mark.parametrize("title", WALKTHROUGHS)
def test_walkthrough_prints_what_it_shows(title, checkout_directory):
    assert WALKTHROUGHS[title]
    for command, expected in WALKTHROUGHS[title]:
        process = run_shell_command(command)
        assert process.returncode == command.endswith("# exits with 1"), (command, process.stdout, process.stderr)
        assert_output_has_lines(process.stdout, expected)


DIAGNOSES = [step for steps in read_transcripts(ROOT / "docs" / "diagnosing.md").values() for step in steps]


@pytest.mark.parametrize(("command", "expected"), DIAGNOSES, ids=[command for command, _ in DIAGNOSES])
def test_diagnosis_prints_what_it_shows(command, expected, monkeypatch):
    monkeypatch.chdir(FAILURES)
    assert_output_has_lines(CliRunner().invoke(cli.commands, shlex.split(command)[1:]).stdout, expected)


def test_the_python_example_runs(checkout_directory):
    results = doctest.testfile(str(ROOT / "docs" / "usage.md"), module_relative=False)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+\.(?:md|py|c)|[\w./-]+/)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
