"""`t2da serve`."""

from contextlib import suppress
from typing import Annotated

import typer

from t2da.cli import options


def serve(
    run: options.Run,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None, typer.Option(envvar="T2DA_TOKEN", help="A secret that every client must send.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name that clients reach this server by.")
    ] = None,
    limit: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Change a limit, such as episodes=100.")
    ] = None,
    default_prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The instruction of an openpi request without a prompt."),
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="CLIENT_KEY=KEY", help="Map a client's observation key to the agent's."),
    ] = None,
    playground: Annotated[bool, typer.Option(help="Serve the playground page and its rollouts.")] = True,
    suite: options.SuiteName = None,
    env: options.Env = None,
    force: Annotated[bool, typer.Option("--force", help="Serve an agent that the checks flagged.")] = False,
) -> None:
    """An HTTP API, an openpi WebSocket server and a playground page."""
    from t2da.schema import build_settings
    from t2da.serve import Access, Limits, create_app
    from t2da.serve.server import bind_socket, create_server, get_url

    access = Access(host, token, tuple(allow_host or ()))
    limits = build_settings(Limits, "limit", options.parse_key_values(limit, "--limit"))
    renames = options.parse_key_values(rename, "--rename")
    # Bind first, so that a port in use is reported before the agent loads.
    with bind_socket(access, port) as listener, suppress(KeyboardInterrupt):
        app = create_app(
            run,
            suite=suite,
            env=env,
            access=access,
            limits=limits,
            playground=playground,
            force=force,
            default_prompt=default_prompt,
            renames=renames,
        )
        listener.listen()
        typer.echo(f"Serving on {get_url(listener)} (Ctrl-C stops it)")
        create_server(app).run([listener])
