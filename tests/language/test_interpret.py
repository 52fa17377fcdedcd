import json

import pytest
from typer.testing import CliRunner

import t2da
from t2da.cli import app

INSTRUCTION = "Please navigate to the goal position of (0.3, -0.4)"


def test_interpret_returns_the_values_and_refuses_like_instruct(quick_run):
    agent = t2da.load(quick_run())
    interpretation = agent.interpret(INSTRUCTION)
    assert interpretation.instruction == INSTRUCTION
    assert list(interpretation.values.values()) == [0.3, -0.4]
    assert len(set(interpretation.nearest) & set(agent.metadata.instructions)) == 3
    with pytest.raises(t2da.RefusedInstruction):
        agent.interpret("make me a sandwich")
    assert agent.interpret("make me a sandwich", force=True).refusal_reason


def test_play_and_embed_show_the_interpretation_first(quick_run):
    play, embed = (
        CliRunner().invoke(app, [name, str(quick_run()), INSTRUCTION]) for name in ("play", "embed")
    )
    assert play.stdout.startswith(f"Understood as {INSTRUCTION!r}")
    assert embed.stderr.startswith(f"Understood as {INSTRUCTION!r}")
    assert json.loads(embed.stdout)
