"""The selection of a Python, of an extra's requirements, and of the tests that an environment runs."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT, finish, start_python

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def run_find_python(*versions, **environment):
    command = [ROOT / "scripts/find-python", *versions]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def get_extra_requirements(extra, python_version):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    requirements = map(Requirement, extras[extra])
    return [str(item) for item in requirements if item.marker.evaluate({"python_version": python_version})]


def test_find_python_prefers_the_python_variable():
    assert run_find_python("3.99", PYTHON_VERSION, PYTHON=sys.executable).stdout == f"{sys.executable}\n"


def test_find_python_searches_pyenv_versions(tmp_path):
    python = tmp_path / "versions/3.99.1/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text("#!/bin/sh\necho 3.99\n")
    python.chmod(0o755)
    assert run_find_python("3.99", PYENV_ROOT=str(tmp_path)).stdout == f"{python}\n"


def test_find_python_fails_without_a_matching_version():
    result = run_find_python("3.99", PYTHON=sys.executable)
    assert (result.returncode, result.stdout) == (2, "")
    assert "3.99" in result.stderr


@pytest.mark.parametrize("extra", ["xla", "tpu", "plan", "pallas"])
def test_extra_names_the_setup_command_only_on_an_unsupported_python(extra):
    (requirement,) = get_extra_requirements(extra, "3.15")
    assert "Run: scripts/setup " in requirement
    supported_requirements = get_extra_requirements(extra, "3.12")
    assert supported_requirements and "scripts/setup" not in "".join(supported_requirements)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", ["def test_skipped(): pytest.skip('no data')", "pytest.skip('no data', allow_module_level=True)"]
)
def test_fail_on_skip_fails_a_skipped_test_or_module(source, tmp_path):
    (tmp_path / "test_sample.py").write_text(f"import pytest\n{source}\ndef test_passing(): assert True\n")
    command = ("-m", "pytest", "-p", "tests.conftest", "--rootdir", tmp_path, "--continue-on-collection-errors")
    assert "no data (--fail-on-skip is set)" in finish(start_python(*command, "--fail-on-skip", tmp_path), status=1)
