"""Decides which hosts a link may lead to."""

import ipaddress
from collections.abc import Collection
from ipaddress import IPv4Address, IPv6Network

# IPv6 ranges whose last four bytes are an IPv4 address: mapped, compatible, translated and NAT64.
IPV4_EMBEDDINGS = [
    IPv6Network(net) for net in ("::ffff:0:0/96", "::/96", "::ffff:0:0:0/96", "64:ff9b::/96")
]
GLOBAL_UNICAST = IPv6Network("2000::/3")


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if ip.version == 6:
        if any(ip in network for network in IPV4_EMBEDDINGS):
            ip = IPv4Address(ip.packed[-4:])
        elif ip not in GLOBAL_UNICAST:
            return False
        else:
            ip = ip.sixtofour or ip
    return ip.is_global and not ip.is_multicast


def is_listed(host: str, domains: Collection[str]) -> bool:
    def canonical(name: str) -> str:
        return name.strip("[]").rstrip(".").lower()

    return canonical(host) in map(canonical, domains)
