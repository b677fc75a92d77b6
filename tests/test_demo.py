import dataclasses
import re
import subprocess
import sys

import pytest

from functional_grads.demo import main, problems

WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["matplotlib", "torchvision"]))
runpy.run_module("functional_grads", run_name="__main__")
"""


def test_the_command_solves_five_problems_with_the_base_dependencies():
    run = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.findall(r"^(\d)\. ", run.stdout, re.MULTILINE) == list("12345")
    answers = [line for line in run.stdout.splitlines() if re.search(r"\dx$", line)]
    assert len(answers) == 7 and not any("loop" in line for line in answers)
    assert run.stdout.count("extrapolated") == 2
    assert "Warning" not in run.stderr


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_answer_fails_the_command(factor, capsys):
    def spoiled():
        (question,) = problems.input_gradients()
        yield dataclasses.replace(question, loop=lambda: factor * question.loop())

    assert main([spoiled]) == 1
    assert "FAILED" in capsys.readouterr().out
