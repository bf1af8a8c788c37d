"""The kernel cache, on a copy of the compiler package with small kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import streamiforest

pytestmark = pytest.mark.slow

CALLEE_SOURCE = """from streamiforest.compiler.decorators import compile_kernel
from streamiforest.constants import FACTOR
@compile_kernel
def get_factor():
    return FACTOR
"""
CALLER_SOURCE = """{import_statement}
from streamiforest.compiler.decorators import compile_kernel
@compile_kernel
def multiply(value):
    return value * {callee}()
"""
PROGRAM = """import sys
from streamiforest.caller import multiply
print(multiply({}), "scipy.linalg" in sys.modules)
"""
IMPORT_STYLES = {
    "from streamiforest.callee import get_factor": "get_factor",
    "from .callee import get_factor as renamed": "renamed",
    "from . import callee": "callee.get_factor",
    "import streamiforest.callee": "streamiforest.callee.get_factor",
}


class RunResult(NamedTuple):
    output: str
    has_compiled: bool
    has_loaded_scipy: bool


@pytest.fixture
def package_directory(tmp_path):
    directory = tmp_path / "streamiforest"
    shutil.copytree(Path(streamiforest.__file__).with_name("compiler"), directory / "compiler")
    (directory / "__init__.py").touch()
    (directory / "constants.py").write_text("FACTOR = 2\n")
    (directory / "callee.py").write_text(CALLEE_SOURCE)
    write_caller(directory, next(iter(IMPORT_STYLES)))
    return directory


def write_caller(directory, import_statement):
    callee = IMPORT_STYLES[import_statement]
    source = CALLER_SOURCE.format(import_statement=import_statement, callee=callee)
    (directory / "caller.py").write_text(source)


def start_program(package_directory, argument=3):
    home = str(package_directory.parent / "home")
    return subprocess.Popen(
        [sys.executable, "-B", "-c", PROGRAM.format(argument)],
        cwd=package_directory.parent,
        env=os.environ | {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_result(process):
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert stderr.count("compiling") <= 1
    output, has_loaded_scipy = stdout.split()
    return RunResult(output, "compiling" in stderr, has_loaded_scipy == "True")


def run_program(package_directory):
    return wait_for_result(start_program(package_directory))


@pytest.mark.parametrize("import_statement", IMPORT_STYLES)
def test_changed_constant_of_a_callee_invalidates_the_entry(package_directory, import_statement):
    write_caller(package_directory, import_statement)
    assert run_program(package_directory)[:2] == ("6", True)
    assert run_program(package_directory) == ("6", False, False)
    (package_directory / "constants.py").write_text("FACTOR = 5\n")
    assert run_program(package_directory)[:2] == ("15", True)


def test_entry_follows_a_moved_callee_and_ignores_unrelated_changes(package_directory):
    assert run_program(package_directory)[:2] == ("6", True)
    (package_directory / "constants.py").write_text("# A comment.\nUNUSED = 1\nFACTOR = 2\n")
    assert run_program(package_directory)[:2] == ("6", False)
    (package_directory / "moved.py").write_text(CALLEE_SOURCE.replace("n FACTOR", "n -FACTOR"))
    (package_directory / "callee.py").write_text("from .moved import *\n")
    assert run_program(package_directory)[:2] == ("-6", True)


def test_corrupt_entry_is_compiled_again(package_directory):
    run_program(package_directory)
    for path in package_directory.glob("__pycache__/*.kernel"):
        path.write_bytes(path.read_bytes()[:-10])
    assert run_program(package_directory)[:2] == ("6", True)


def test_read_only_installation_uses_the_user_cache_directory(package_directory):
    # A file with the directory's name blocks root too, which permissions would not.
    (package_directory / "__pycache__").touch()
    (package_directory.parent / "home").touch()
    assert run_program(package_directory)[:2] == ("6", True)
    (package_directory.parent / "home").unlink()
    assert run_program(package_directory)[:2] == ("6", True)
    assert run_program(package_directory)[:2] == ("6", False)


def test_concurrent_processes_fill_an_empty_cache(package_directory):
    for _ in range(2):
        processes = [start_program(package_directory, argument) for argument in (3, 0.5, 3, 0.5)]
        results = [wait_for_result(process) for process in processes]
        assert [result.output for result in results] == ["6", "1.0", "6", "1.0"]
    assert not any(result.has_compiled for result in results)
