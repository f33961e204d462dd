import inspect
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

import memra_llm

MANUAL = Path(__file__).parents[2] / "docs/python.md"


def test_importing_the_package_imports_no_framework():
    code = "import sys, memra_llm, memra_llm.identity; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "memra_llm._native" in modules
    assert not {"numpy", "torch", "transformers", "vllm"} & set(modules)


def test_the_wheel_is_abi3_and_brings_the_command():
    package = distribution("memra-llm")
    assert "Tag: cp310-abi3-" in package.read_text("WHEEL")
    (program,) = (file.locate() for file in package.files if file.name == "memra-cache")
    version = subprocess.check_output([program, "--version"], text=True)
    assert version.split() == ["memra-cache", package.version]
    subprocess.run([program, "replay", "--device", "cpu", "--limit", "5"], check=True)


def test_the_stubs_match_the_module(tmp_path):
    pytest.importorskip("mypy")
    # Checking the frameworks' own types would take minutes.
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = skip\n")
    command = ["-m", "mypy.stubtest", "--mypy-config-file", "mypy.ini", "memra_llm._native"]
    subprocess.run([sys.executable, *command], cwd=tmp_path, check=True)


def test_everything_public_has_a_docstring():
    classes = [getattr(memra_llm, name) for name in memra_llm.__all__]
    members = [value for each in classes for name, value in vars(each).items() if name[0] != "_"]
    assert [each for each in classes + members if not inspect.getdoc(each)] == []


@pytest.mark.parametrize(
    "code",
    re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S),
    ids=lambda code: code.split()[1],
)
def test_the_manual_s_code_runs(code, tmp_path, monkeypatch):
    assert "assert " in code
    monkeypatch.chdir(tmp_path)
    exec(code, {})
