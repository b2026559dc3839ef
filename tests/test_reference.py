"""Holds the manual's signatures, flags, attributes and keys to the code."""

import argparse
import ast
import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

from opscope import client, hooks
from opscope.client.cli.main import COMMANDS, _parser
from opscope.client.cli.target import add_target_arguments
from opscope.client.request import Request
from opscope.hooks.auditing.results import Finding, Outcome
from opscope.hooks.recording.filters import Filters
from opscope.hooks.recording.recorder import Recorder

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE, AUDIT = ((ROOT / "docs" / name).read_text() for name in ("reference.md", "audit.md"))
PUBLIC = {name: getattr(package, name) for package in (client, hooks) for name in package.__all__}
OWNERS = {"client": client.Client, "report": client.Report, "trace": hooks.Trace, "recorder": Recorder}
FILTERS = inspect.signature(Filters.of).parameters


def meanings(name):
    """The signatures that a name in the manual may stand for, without `self`."""
    owner, _, last = name.rpartition(".")
    classes = [OWNERS[owner]] if owner in OWNERS else [] if owner else [*OWNERS.values()][:3]
    methods = [getattr(each, last) for each in classes if inspect.isfunction(getattr(each, last, None))]
    assert methods or owner not in OWNERS, f"there is no {name}"
    found = [inspect.signature(method.__get__(object())) for method in methods]
    if function := {**PUBLIC, "Request": Request}.get(name):
        found.append(inspect.signature(function))
    return found


def as_documented(signature):
    """Without annotations and `/`, with the filters as one, and with no default that is a private object."""
    shown = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            parameter = parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD)
        if type(parameter.default) is object:
            parameter = parameter.replace(default=parameter.empty)
        shown.append(parameter.replace(annotation=parameter.empty))
    if FILTERS.keys() <= signature.parameters.keys():
        shown = [each for each in shown if each.name not in FILTERS]
        shown.append(inspect.Parameter("filters", inspect.Parameter.VAR_KEYWORD))
    return str(inspect.Signature(shown)).replace("'", '"')


def fits(arguments, signature):
    """Whether the text is the signature itself, or a call that it takes."""
    if arguments == as_documented(signature):
        return True
    try:
        call = ast.parse(f"f{arguments}", mode="eval").body
        given = [each for each in call.args if getattr(each, "value", None) is not ...]
        signature.bind_partial(*given, **{keyword.arg: None for keyword in call.keywords})
    except (SyntaxError, TypeError):
        return False
    return not any(getattr(keyword.value, "value", 0) is None for keyword in call.keywords)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_signature_is_the_codes_and_each_call_can_be_made(page):
    """A span with `=None` states a signature, so it must be exact."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, arguments in re.findall(r"`(?:with )?([\w.]+)(\([^`\n]*\))`", prose):
        if ")." not in arguments and (signatures := meanings(name)):
            assert any(fits(arguments, each) for each in signatures), [name, *map(as_documented, signatures)]


def test_the_reference_states_every_public_name_with_its_whole_signature():
    methods = ["run", "submit", "measure", "capture", "audit", "options", "put", "workers"]
    functions = [(name, getattr(client.Client, name).__get__(object())) for name in methods]
    for name, value in [*PUBLIC.items(), *functions]:
        if inspect.isroutine(value) or name in ("Client", "LocalCluster", "Script"):
            assert f"`{name}{as_documented(inspect.signature(value))}`" in REFERENCE
        else:
            assert f"`{name}`" in REFERENCE


def test_each_error_has_its_documented_exit_status():
    stated = dict(re.findall(r"^\| `(\w+)` \|.*\| (\d) \|$", REFERENCE, re.MULTILINE))
    errors = [each for each in PUBLIC.values() if each in client.OpscopeError.__subclasses__()]
    assert stated == {error.__name__: str(error.exit_status) for error in errors}


def flags_of(parser):
    flags = set()
    for action in parser._actions:
        flags.update(action.option_strings[:1])
        if isinstance(action, argparse._SubParsersAction):
            flags.update(*map(flags_of, action.choices.values()))
    return flags - {"-h"}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_row_lists_its_own_flags(command):
    [row] = re.findall(rf"^\| `{command}\b[^|]*\|[^|]*\|[^|]*\]\([^|]*\|$", REFERENCE, re.MULTILINE)
    shared = argparse.ArgumentParser()
    add_target_arguments(shared)
    listed = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", row.rpartition("[")[0]))
    if "filters" in row:
        listed |= {f"--{name}" for name in FILTERS}
    flags = flags_of(_parser(command))
    assert (
        listed
        <= flags
        <= listed | (flags_of(shared) if re.search("TARGET|TABLE|sweep|--timeout", row) else set())
    )


def test_each_environment_variable_is_listed():
    folders = ("broker", "client", "hooks", "worker")
    source = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    used = {re.sub(r"(?<=MAX_).*", "*", name) for name in re.findall(r'"(OPSCOPE_\w+)', source)}
    assert used == set(re.findall(r"^\| `(OPSCOPE_[\w*]+)`", REFERENCE, re.MULTILINE))


def table(heading):
    """The names in the first and in the second column of each row of a table in the audit's page."""
    rows = AUDIT.partition(f"\n| {heading} |")[2].partition("\n\n")[0].splitlines()[2:]
    return [[re.findall(r"`(\w+)", cell) for cell in row.split("|")[1:3]] for row in rows]


def test_the_audits_page_has_the_keys_and_the_attributes_of_a_report(tmp_path):
    report = client.Report(Outcome([Finding("add.0.forward", "add", "forward", 0, "", "", 0, "wrong", "")]))
    report.save_json(tmp_path / "report.json")
    written = json.loads((tmp_path / "report.json").read_text())
    keys = {name: values for names, values in table("Key") for name in names}
    assert keys.keys() == written.keys()
    assert set(written["findings"][0]) <= set(keys["findings"])
    assert {name for names, _ in table("`Report`") for name in names} == {
        name for name in dir(report) if not name.startswith("_")
    }
    assert {name for names, _ in table("`Finding`") for name in names} <= {
        field.name for field in dataclasses.fields(Finding)
    }
