"""Promises about the code's shape and its help that the import linter cannot check."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

import fidfleet
from fidfleet.cli.main import app
from guides import ROOT, blocks
from making import write_files


def commands(command=None, words=()):
    command = command or typer.main.get_command(app)
    if not hasattr(command, "commands") or command.invoke_without_command:
        yield words
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, (*words, name))


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_help_has_an_example_that_parses_and_shows_flags_as_flags(command, words):
    text = command(*words, "--help").stdout
    examples = re.findall(r"^ +fidfleet (.*)", text.partition("Example")[2], re.MULTILINE)
    assert examples
    for example in map(shlex.split, examples):
        target = typer.main.get_command(app)
        for word in words:
            assert example.pop(0) == word
            target = target.commands[word]
        target.make_context(words[-1], example)
    assert re.search(r"--help +Show", text)
    assert not re.search(r"<bool>|BOOL|--json \w", text)


def public_functions():
    for name in fidfleet.__all__:
        value = getattr(fidfleet, name)
        if inspect.isfunction(value):
            yield value
        elif inspect.isclass(value) and not issubclass(value, Exception):
            yield value
            members = inspect.getmembers(value, inspect.isfunction)
            yield from (
                member
                for called, member in members
                if called == member.__name__ and called[0] != "_"
            )


@pytest.mark.parametrize("function", list(public_functions()), ids=lambda f: f.__qualname__)
def test_every_public_function_documents_its_parameters(function):
    text = inspect.getdoc(function) or ""
    if inspect.isclass(function):
        text += inspect.getdoc(function.__init__) or ""
    names = [n for n in inspect.signature(function).parameters if n != "self" and n[0] != "_"]
    assert text
    assert [name for name in names if not re.search(rf"^ +\*?{name}:", text, re.MULTILINE)] == []


def test_the_packages_stay_shallow_and_sorted():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    contracts = project["tool"]["importlinter"]["contracts"]
    (layers,) = (each["layers"] for each in contracts if each.get("containers") == ["fidfleet"])
    assert len(layers) <= 8
    for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        assert len(list((ROOT / package).glob("*.py"))) <= 6


EVERYWHERE = """
import fidfleet
from pathlib import Path
from fidfleet.cli.main import app
from fidfleet.leaderboard.manifest import read_manifest
from fidfleet.nightly.watch import read_watches
from fidfleet.run import scoring

specs = []
scoring.submit_spec = lambda spec: specs.append(spec) or "job"
fidfleet.submit("a", reference="b", frame=1, reference_frame=2)
app("score a --reference b --frame 3 --reference-frame 4 --detach".split(), standalone_mode=False)
print(*(each.frame for spec in specs for each in (spec.samples, spec.reference)))
print(read_watches()[0].spec.reference.frame, read_manifest(Path("m.csv"))[0][0].source.frame)
print("frame: Which frame" in fidfleet.score.__doc__)
"""


def test_the_manuals_new_option_is_one_line_and_appears_everywhere():
    line = blocks("docs/extending.md", "python")[-1]
    specs = shutil.copytree(ROOT / "orchestrator/fidfleet", Path("fidfleet")) / "config/specs.py"
    specs.write_text(specs.read_text().replace("    column: ", f"    {line}    column: "))
    watch = (
        'name="w"\ncheckpoints="*"\ngenerator="g:f"\nsamples=9\nreference="b"\nreference-frame=5'
    )
    write_files(
        Path(), {"fidfleet.toml": f"[[watch]]\n{watch}", "m.csv": "name,samples,frame\nx,a,6"}
    )
    done = subprocess.run([sys.executable, "-c", EVERYWHERE], capture_output=True, text=True)
    assert done.stdout.split() == ["job", *"123456", "True"], done.stderr
