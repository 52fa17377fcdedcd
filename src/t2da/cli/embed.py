"""`t2da embed`."""

import json

import typer

from t2da.cli import options


def embed(run: options.Run, instruction: options.Instruction, force: options.Force = False) -> None:
    """Print, as JSON, what an exported graph needs for one instruction."""
    from t2da.agent.serialization import load
    from t2da.export import task_inputs

    agent = load(run)
    typer.echo(agent.interpret(instruction, force=force), err=True)  # stdout holds only the JSON
    typer.echo(json.dumps(task_inputs(agent, instruction, force=force)))
