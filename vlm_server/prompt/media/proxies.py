"""Reads the operator's proxy from the environment.

aiohttp's `trust_env` does this too, but it also sends the passwords in `.netrc` to any link.
"""

import contextlib
import ipaddress
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from yarl import URL

from vlm_server.prompt.media.failures import MediaError


def proxy_for(url: URL) -> URL | None:
    """The proxy that `http_proxy`, `https_proxy` and `no_proxy` give for a link, if any."""
    proxies = getproxies_environment()
    if not (proxy := proxies.get(url.scheme)):
        return None
    is_exempt = proxy_bypass_environment(f"{url.raw_host}:{url.port}", proxies)
    if is_exempt or _is_in_networks(url.host or "", proxies.get("no", "").split(",")):
        return None
    with contextlib.suppress(ValueError):
        address = URL(proxy if "://" in proxy else f"http://{proxy}")
        if address.scheme in ("http", "https") and address.host:
            return address
    raise MediaError(f"the server's {url.scheme}_proxy is not an http or https URL")


def _is_in_networks(host: str, networks: list[str]) -> bool:
    """Whether `host` is in a `no_proxy` range such as 10.0.0.0/8. urllib ignores such ranges."""
    for network in networks:
        with contextlib.suppress(ValueError):  # the host or the entry is a name, not an address
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return True
    return False
