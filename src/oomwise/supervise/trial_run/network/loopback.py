"""Moves this process into a network of its own, where this machine's names and addresses lead to its loopback."""

import contextlib
import socket
import struct
from pathlib import Path

import psutil

from oomwise.supervise.trial_run import kernel

HOSTS_FILE = Path("/etc/hosts")
_SET_FLAGS, _SET_ADDRESS, _SET_NETMASK, _IS_UP = 0x8914, 0x8916, 0x891C, 1


def own_names() -> list[str]:
    name = socket.gethostname()
    return list(dict.fromkeys([name, name.partition(".")[0]]))


def own_addresses() -> list[str]:
    every = (one for addresses in psutil.net_if_addrs().values() for one in addresses)
    return [one.address.partition("%")[0] for one in every if one.family in (socket.AF_INET, socket.AF_INET6)]


def hosts_with_own_name() -> bytes:
    """torchrun and gloo look up the machine's name, and no name server can be reached."""
    return HOSTS_FILE.read_bytes() + f"\n127.0.1.1 {' '.join(own_names())}\n".encode()


def enter() -> None:
    import fcntl

    addresses = [one for one in own_addresses() if ":" not in one and not one.startswith("127.")]
    kernel.unshare(kernel.NETWORK_NAMESPACE)
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        with contextlib.suppress(OSError):  # gVisor refuses, and has it up already. The guard's trial connects to it.
            fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _IS_UP))
        for number, address in enumerate(addresses):
            with contextlib.suppress(OSError):  # only a job that names the address needs it
                for request, value in ((_SET_ADDRESS, address), (_SET_NETMASK, "255.255.255.255")):
                    alias = struct.pack("16sH2x4s16x", b"lo:%d" % number, socket.AF_INET, socket.inet_aton(value))
                    fcntl.ioctl(control, request, alias)
