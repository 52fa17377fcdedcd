"""The server's access rules and resource limits."""

from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address

from pydantic import Field, PositiveFloat, PositiveInt

from t2da.errors import UserError
from t2da.schema import StrictModel

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
WILDCARD_ADDRESS = "0.0.0.0"  # the default host of openpi's client; a connection to it arrives on loopback
MIN_TOKEN_LENGTH = 16


class Limits(StrictModel):
    request_bytes: PositiveInt = Field(
        256 * 1024, description="Size of a body or a WebSocket message. The default is higher with cameras."
    )
    frame_pixels: PositiveInt = Field(2**23, description="Pixels of a PNG or JPEG frame.")
    read_seconds: PositiveFloat = Field(30, description="Timeout for receiving a request's headers and body.")
    episodes: PositiveInt = Field(
        2000, description="Active episodes. The default is lower if they exceed 1 GiB."
    )
    idle_seconds: PositiveFloat = Field(300, description="Time until an idle episode expires.")
    steps: PositiveInt = Field(256, description="Pending steps.")
    readings: PositiveInt = Field(64, description="Pending instructions.")
    rollouts: PositiveInt = Field(2, description="Pending playground rollouts.")
    rollout_seconds: PositiveFloat = Field(120, description="Timeout of one rollout.")


@dataclass(frozen=True)
class Access:
    """A `host` or a name that is not loopback requires a `token`."""

    host: str = "127.0.0.1"  # the address to listen on
    token: str | None = field(default=None, repr=False)
    names: tuple[str, ...] = ()  # additional allowed host names

    def __post_init__(self) -> None:
        if self.token is None:
            if exposed := [name for name in (self.host, *self.names) if not _is_loopback(name)]:
                raise UserError(
                    f"Other machines could reach {exposed[0]!r}, so it needs a token: set T2DA_TOKEN or pass "
                    "--token. To make one: python -c 'import secrets; print(secrets.token_urlsafe())'"
                )
        elif len(self.token) < MIN_TOKEN_LENGTH or not all("!" <= char <= "~" for char in self.token):
            raise UserError(f"A token needs at least {MIN_TOKEN_LENGTH} ASCII characters, and no spaces.")

    def is_allowed_host(self, name: str) -> bool:
        """DNS rebinding can forge a host name, but not an IP address."""
        allowed = [host.lower() for host in (*LOOPBACK_NAMES, WILDCARD_ADDRESS, self.host, *self.names)]
        return name in allowed or (not _is_loopback(self.host) and _parse_address(name) is not None)

    def is_allowed_interface(self, local_address: str) -> bool:
        """Another ASGI server may listen on more interfaces than `host`. Those require a token too."""
        address = _parse_address(local_address)
        return bool(self.token) or address is None or address.is_loopback


def _parse_address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _parse_address(name)
    return address.is_loopback if address else name.lower() == "localhost"
