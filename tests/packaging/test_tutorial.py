"""`make test-tutorial`: docs/tutorial.md as it is written, from a wheel, outside the checkout."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.emulator import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text()
BLOCKS = re.findall(r"^```(sh|python)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def run(home, clone, tmp_path_factory):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "CMAKE_ARGS": "-DPURIFY_CUDA=OFF",
    }
    wheels = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", wheels, clone()], env=environment, check=True
    )
    (wheel,) = wheels.iterdir()
    subprocess.run(
        [home / "bin/pip", "install", "--no-compile", f"{wheel}[serve]", "openai"],
        env=environment,
        check=True,
    )
    return lambda script, folder: subprocess.check_output(
        ["sh", "-ec", script], cwd=folder, env=environment, text=True
    )


def as_script(blocks):
    return "".join(text if kind == "sh" else f"python - <<'END'\n{text}END\n" for kind, text in blocks)


def test_its_commands_protect_the_model(run, tmp_path):
    first = next(block for block in BLOCKS if block[0] == "python")
    shown = run(as_script(block for block in BLOCKS if block[0] == "sh" or block is first), tmp_path)
    assert len(json.loads((tmp_path / "scan/results.json").read_text())["passages"]) == 3
    assert f"POLICY={json.loads((tmp_path / 'audit/results.json').read_text())['recommended']}\n" in PAGE
    assert (tmp_path / "trial/model.safetensors").exists()
    assert "Held-out bits per byte" in shown
    assert '"power":0.8' in shown


def test_its_python_runs_alone_in_an_empty_folder(run, tmp_path):
    joined = "".join(text for kind, text in BLOCKS if kind == "python")
    assert "'power': 0.8" in run(as_script([("python", joined)]), tmp_path)
