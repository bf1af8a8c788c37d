"""The manual's code runs, its links resolve, and its reference matches the public API."""

import ast
import doctest
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import streamiforest
from streamiforest import errors, evaluation, kafka
from streamiforest.report import Report

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
API_PAGE = ROOT / "docs/api.md"
# The Python blocks of each page of release 0.1.0, verbatim. Never edit them.
RELEASED_PROGRAMS = sorted(ROOT.glob("tests/reference/docs_v1/*.txt"))
README_OUTPUT = r"True amount is 240, 1\dx this card's usual"

# Members that other packages of streamiforest call, but users do not.
INTERNAL_MEMBERS = {
    "Detector": {"try_batch", "time_reader", "budget_share"},
    "IntervalAggregator": {"export_state", "from_state"},
    "Evaluation": {"add_results"},
}
FOREST_SETTINGS = {"n_trees", "sample_size", "max_depth", "max_features", "scoring", "seed"}


def extract_python_code(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return "\n".join(blocks)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def read_section(page, heading):
    """Return the text under `heading`, with its subsections."""
    match = re.search(rf"^(#+) {heading}\n", read_prose(page), re.MULTILINE)
    next_heading = rf"^#{{1,{len(match[1])}}} "
    return re.split(next_heading, match.string[match.end() :], flags=re.MULTILINE)[0]


def list_code_names(text):
    """Return the name in each code span, such as "load" for `Detector.load(path)`."""
    return {span.partition("(")[0].rpartition(".")[2] for span in re.findall(r"`(.+?)`", text)}


def read_documented_defaults(heading):
    """Return the default in each table row that begins with one name and one literal."""
    section = read_section(API_PAGE, heading)
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \| \S", section, re.MULTILINE)
    return {name: ast.literal_eval(default) for name, default in rows}


def get_defaults(class_):
    return {name: item.default for name, item in inspect.signature(class_).parameters.items()}


def run_program(source, directory):
    command = [sys.executable, "-c", source]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(extract_python_code, PAGES)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    output = run_program(extract_python_code(page), tmp_path)
    if page.name == "README.md":
        assert re.match(README_OUTPUT, output)


@pytest.mark.slow
@pytest.mark.parametrize("path", RELEASED_PROGRAMS, ids=lambda path: path.stem)
def test_released_code_blocks_run(path, tmp_path):
    output = run_program(path.read_text(), tmp_path)
    if path.stem == "readme":
        assert re.match(README_OUTPUT, output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    dead_links = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            dead_links.append(f"{path}#{anchor}")
    assert dead_links == []


def test_every_setting_has_a_row_with_its_default():
    forest_defaults = read_documented_defaults("Parameters")
    assert forest_defaults == get_defaults(streamiforest.StreamingIsolationForest)
    documented = read_documented_defaults("Settings")
    documented |= {name: forest_defaults[name] for name in FOREST_SETTINGS}
    assert documented == get_defaults(streamiforest.Detector)
    assert documented.keys() == set(streamiforest.Settings.__struct_fields__)


def test_every_exported_name_is_in_the_reference():
    error_names = [name for name, _ in inspect.getmembers(errors, inspect.isclass)]
    names = {*streamiforest.__all__, *kafka.__all__, *error_names}
    assert names - list_code_names(read_prose(API_PAGE)) == set()


@pytest.mark.parametrize(
    ("class_", "page_name", "heading"),
    [
        (streamiforest.Detector, "api.md", "Detector"),
        (streamiforest.Verdict, "api.md", "Verdict"),
        (streamiforest.Reason, "api.md", "Reason"),
        (streamiforest.Incident, "api.md", "Incident"),
        (streamiforest.StreamingIsolationForest, "api.md", "StreamingIsolationForest"),
        (streamiforest.IntervalAggregator, "api.md", "IntervalAggregator"),
        (evaluation.Evaluation, "api.md", "Evaluation"),
        (evaluation.Summary, "api.md", "Evaluation"),
        (evaluation.ThresholdMetrics, "api.md", "Evaluation"),
        (Report, "api.md", "Report"),
        (kafka.KafkaWorker, "kafka.md", "From Python"),
    ],
)
def test_every_public_member_is_in_its_section(class_, page_name, heading):
    members = {name for name in vars(class_) if not name.startswith("_")}
    documented = list_code_names(read_section(ROOT / "docs" / page_name, heading))
    assert members - documented == INTERNAL_MEMBERS.get(class_.__name__, set())


@pytest.mark.parametrize(
    "module_name", ["detector.detector", "forest.estimator", "transforms.intervals", "evaluation"]
)
def test_docstring_examples(module_name):
    result = doctest.testmod(importlib.import_module(f"streamiforest.{module_name}"))
    assert result.attempted
    assert not result.failed
