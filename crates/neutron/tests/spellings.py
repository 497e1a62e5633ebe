"""Writes spellings.json: what the real server accepts, sends to agents, and means by it.

    .cache/venv/bin/python crates/neutron/tests/spellings.py >crates/neutron/tests/spellings.json

Each candidate passes through the API's converters and validators, and then through the
object that carries it. Those that the server refuses are left out.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import netaddr
from neutron.extensions import securitygroup as api
from neutron.objects.port.extensions.allowedaddresspairs import AllowedAddressPair
from neutron.objects.securitygroup import SecurityGroupRule
from neutron_lib import constants, exceptions
from neutron_lib.api import validators
from neutron_lib.api.validators import allowedaddresspairs
from oslo_config import cfg
from webob.exc import HTTPBadRequest

REFUSALS = (
    exceptions.NeutronException,
    HTTPBadRequest,
    netaddr.AddrFormatError,
    ValueError,
)
MACS = """
    00:00:5e:00:01:01 00:00:5E:00:01:01 0:0:5e:0:1:1 0-0-5E-0-1-1 00-00-5e-00-01-01
    0000.5e00.0101 0.5e00.101 0:5e00:101 0-5E00-101 00005e-000101 0005e:00101 00005e000101
    0005e000101 020000000019 20000000019 fa:16:3e:a:b:c 2.3.4 5e:101 0:0:5e-0:1:1 0.0.5e.0.1.1
    000:0:5e:0:1:1 +0:0:5e:0:1:1 0x005e000101 1577058561 02:00:00:00:00:00:00:01
"""
PREFIXES = """
    192.0.2.9 192.0.2.9/32 192.0.2.9/24 0.0.0.0/0 192.0.2.9/0 192.0.2.9/024 192.0.2.9/+24
    192.0.2.9/255.255.255.0 192.0.2.9/0.0.0.255 192.0.2.9/0.0.0.0 192.0.2.9/255.255.255.255
    192.0.2/24 10/8 192.000.002.009 3221225993 2001:db8::9 2001:DB8::9 2001:0db8:0:0:0:0:0:0009
    2001:db8:1:2:3:4:5:: ::2:3:4:5:6:7:8 2001:db8::192.0.2.9 ::ffff:192.0.2.9 ::192.0.2.9/120
    1:2:3:4:5:6:192.0.2.9 2001:db8::9/64 2001:DB8::9/064 2001:db8::9/0000128 2001:db8::9/+64
    2001:db8::9/6_4 2001:db8::9/-0 ::/0 2001:db8::9/ffff:ffff:: 2001:db8::9/FFFF:FF00::
    2001:db8::9/::ffff 2001:db8::9/:: 2001:db8::9/ffff:0:ffff:: fe80::9%eth0 2001:db8::00009
    2001:db8::9/ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff
"""
PROTOCOLS = [
    *api.sg_supported_protocols,
    *["TCP", "Udp", "0", "1", "6", "006", "+6", "58", "255", "256"],
    17,
]
ETHERTYPES = ["IPv4", "ipv4", "IPV6", "ipv6", "0x0800", "2048"]


def sent(kind: Any, field: str, value: Any) -> Any:
    fields = kind.modify_fields_from_db({field: value})
    primitive = kind(**fields).obj_to_primitive()
    return primitive["versioned_object.data"].get(field)


def pair(field: str, text: str) -> Any:
    fields = {"ip_address": "192.0.2.9", field: text}
    allowedaddresspairs._validate_allowed_address_pairs([fields])
    return sent(AllowedAddressPair, field, text)


def network(text: str) -> str:
    return str(netaddr.IPNetwork(text).cidr)


def mac(text: str) -> list[Any]:
    meant = netaddr.EUI(text, dialect=netaddr.mac_unix_expanded)
    return [pair("mac_address", text), str(meant)]


def pair_prefix(text: str) -> list[Any]:
    return [pair("ip_address", text), network(text)]


def rule_prefix(text: str) -> list[Any]:
    stored = api.convert_ip_prefix_to_cidr(text)
    return [sent(SecurityGroupRule, "remote_ip_prefix", stored), network(text)]


def group_address(text: str) -> list[Any]:
    if validators.validate_subnet_list([text]):
        raise ValueError(text)
    return [network(text), network(text)]


def protocol(text: Any) -> list[Any]:
    stored = api.convert_protocol(text)
    name = constants.IP_PROTOCOL_NAME_ALIASES.get(stored, stored)
    number = None if name is None else int(constants.IP_PROTOCOL_MAP.get(name, name))
    return [sent(SecurityGroupRule, "protocol", stored), number]


def ethertype(text: str) -> list[Any]:
    stored = api.convert_ethertype_to_case_insensitive(text)
    return [sent(SecurityGroupRule, "ethertype", stored), stored]


def rows(read: Callable[[Any], list[Any]], candidates: list[Any]) -> str:
    lines = []
    for typed in candidates:
        try:
            lines.append("  " + json.dumps([typed, *read(typed)]))
        except REFUSALS as error:
            print(f"{read.__name__}: {typed}: {error}", file=sys.stderr)
    return f' "{read.__name__}": [\n' + ",\n".join(lines) + "\n ]"


cfg.CONF.register_opt(cfg.IntOpt("max_allowed_address_pair", default=10))
TABLES = [
    rows(mac, MACS.split()),
    rows(pair_prefix, PREFIXES.split()),
    rows(rule_prefix, PREFIXES.split()),
    rows(group_address, PREFIXES.split()),
    rows(protocol, PROTOCOLS),
    rows(ethertype, ETHERTYPES),
]
print("{\n" + ",\n".join(TABLES) + "\n}")
