"""The worked example as it is printed, with default settings and the real text encoder."""

import json
import re

import numpy as np
import pytest
from manual import list_code_blocks, read_page, run_commands, run_python

import t2da
from t2da.files import read_json

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def oven(tmp_path_factory):
    directory = tmp_path_factory.mktemp("oven")
    (_, env_source), *steps, (_, goals) = list_code_blocks("own-data.md")
    (directory / "oven.py").write_text(env_source)
    (directory / "goals.csv").write_text(goals)
    for language, text in steps:
        if language == "python":
            run_python(directory, "-c", text)
        else:
            run_commands(directory, text)
    return directory / "runs" / "oven"


def test_agent_is_improved_and_passes_checks(oven):
    results = read_json(oven / "results.json")
    assert (results["improvement"]["improved"], results["trust"]["outcome"]) == (True, "passed")
    assert t2da.load(oven).signals.period == 5


def test_agent_holds_new_setpoints(oven):
    command = re.search(r"`(t2da eval runs/oven .*?)`", read_page("own-data.md"))[1]
    scores = json.loads(run_commands(oven.parents[1], command + " --json")[0])
    assert len(scores["tasks"]) == 2
    assert scores["mean_return"] > max(scores["swapped_return"], scores["random_return"]) / 3


def test_paraphrases_and_units_give_same_embedding(oven):
    paraphrases = [
        "hold the oven at one hundred and eighty degrees",
        "HOLD OVEN AT 180C!",
        "Could you set the oven to 180?",
        "keep the temperature at 180-ish",
        "Heat the oven up to 453.15 kelvin",
    ]
    agent = t2da.load(oven)
    np.testing.assert_allclose(
        agent.embed(paraphrases), [agent.embed("Hold the oven at 180 °C")] * 5, atol=1e-4
    )


@pytest.mark.parametrize(
    ("instruction", "reason"),
    [
        ("make me a sandwich", "sandwich"),
        ("I paid 180 dollars for these shoes", "dollars"),
        ("Hold the oven", "no temperature"),
        ("Hold the oven at 900 °C", "far outside"),
        ("Hold the oven at 180,5 °C", "ambiguous"),
        ("Hold the oven for 180 minutes", "minutes"),
        ("Do not hold the oven at 180 °C", "do not"),
        ("Hold the oven at 180 °C or 120 °C", "'or'"),
    ],
)
def test_unsupported_instruction_is_refused(oven, instruction, reason):
    with pytest.raises(t2da.RefusedInstruction, match=reason):
        t2da.load(oven).instruct(instruction)
