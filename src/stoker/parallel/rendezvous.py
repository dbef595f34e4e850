"""Opens the key-value store through which torch.distributed's ranks find each other."""

import contextlib
import fcntl
import os
import socket
from datetime import timedelta

from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from stoker.contract.channel import memory_file
from stoker.parallel.control import MEETING_SECONDS, ControlChannel

SIOCGIFADDR = 0x8915  # the ioctl that reads a network interface's address


def open_store(control: ControlChannel) -> Store:
    """Every rank must call this at the same point, because they exchange the store's address."""
    address = control.rank_info.address
    return _local_store(control) if isinstance(address, str) else _cluster_store(control, address)


def _local_store(control: ControlChannel) -> Store:
    """Returns a store in a memory file of rank 0, which needs no disk and listens on no port."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    # `FileStore` opens its path at every operation, so the descriptors are never closed.
    if control.rank_info.rank == 0:
        descriptor = memory_file("stoker-store")
        control.gather(f"/proc/{os.getpid()}/fd/{descriptor}")
    else:
        descriptor = os.open(control.gather()[0], os.O_RDWR)
    return FileStore(f"/proc/self/fd/{descriptor}", control.size)


def _cluster_store(control: ControlChannel, address: tuple[str, int]) -> Store:
    """Returns a store that rank 0 serves on a free port of its node."""
    host = address[0]
    timeout = timedelta(seconds=MEETING_SECONDS)
    if interface := _interface_towards(address):  # Gloo's own guess is often the loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if control.rank_info.rank == 0:
        store = TCPStore(
            host,
            port=0,
            world_size=control.size,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
        )
        control.gather(store.port)
        return store
    port = control.gather()[0]
    return TCPStore(host, port=port, world_size=control.size, is_master=False, timeout=timeout)


def _interface_towards(address: tuple[str, int]) -> str | None:
    """Returns the name of the network interface through which this address is reached."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # looks up the route, and sends nothing
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == probe.getsockname()[0]:
                    return name
    return None
