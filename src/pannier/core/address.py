"""`OLLAMA_HOST`: where the server listens and where clients find it."""

import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

_SCHEME_PORTS = {"http": 80, "https": 443}
_DIALLED = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Address:
    host: str = "127.0.0.1"
    port: int = 11434
    scheme: str = "http"
    path: str = ""

    @property
    def url(self) -> str:
        """What a client dials. Windows cannot connect to an unspecified address."""
        host = _DIALLED.get(self.host, self.host)
        return f"{self.scheme}://{f'[{host}]' if ':' in host else host}:{self.port}{self.path}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_address(text: str) -> Address:
    """Read `[scheme://]host[:port][/path]`."""
    scheme, _, rest = text.rpartition("://")
    if rest.count(":") > 1 and "[" not in rest:
        rest = f"[{rest}]"
    try:
        parts = urlsplit(f"//{rest}")
        port = parts.port
        default_port = _SCHEME_PORTS[scheme] if scheme else Address.port
    except (ValueError, KeyError):
        raise ValueError(f"{text!r} is not [http://]host[:port], such as 127.0.0.1:11434") from None
    host = parts.hostname or ("0.0.0.0" if port is not None else Address.host)
    port = default_port if port is None else port
    return Address(host, port, scheme or "http", parts.path.rstrip("/"))
