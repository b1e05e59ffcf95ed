"""Claims the server's addresses, before any model loads, and holds them until it exits.

grpcio must open its own sockets, so each worker listens for itself. On TCP they share the port with
SO_REUSEPORT. A unix socket cannot be shared: worker n listens on PATH.n, and PATH is a hard link
that the supervisor moves from one warm worker to the next. HTTP sockets are simply inherited.
"""

import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from tokend.errors import StartupError
from tokend.process.address import TcpAddress, parse_address

_BACKLOG = 2048


class Listeners(contextlib.ExitStack):
    def __init__(self, workers: int, socket_mode: int) -> None:
        super().__init__()
        self._workers, self._socket_mode = workers, socket_mode
        self._grpc: list[TcpAddress | Path] = []
        self._turns = count()
        self.public: list[str] = []

    def claim_grpc(self, text: str) -> str:
        """Gives the address as clients should write it, with port 0 resolved."""
        address = parse_address(text)
        with _explained(text):
            if isinstance(address, Path):
                self._claim_path(address, [_worker_path(address, worker) for worker in range(self._workers)])
            else:
                address = self._hold_port(address)
        self._grpc.append(address)
        return self._announce(address)

    def claim_http(self, text: str) -> tuple[socket.socket, str]:
        address = parse_address(text)
        with _explained(text):
            if isinstance(address, Path):
                self._claim_path(address, [])
                listener = self.enter_context(socket.socket(socket.AF_UNIX))
                with self.creating_sockets():
                    listener.bind(str(address))
            else:
                listener = self.enter_context(_bind(address, socket.SO_REUSEADDR))
                address = TcpAddress(*listener.getsockname()[:2])
            # Now, since only a listening socket keeps others off the port. Early callers wait for a worker.
            listener.listen(_BACKLOG)
        return listener, self._announce(address)

    def grpc_addresses(self, worker: int) -> list[str]:
        return [
            f"unix:{_worker_path(address, worker)}" if isinstance(address, Path) else str(address)
            for address in self._grpc
        ]

    @contextlib.contextmanager
    def creating_sockets(self) -> Iterator[None]:
        """Socket files are born with their mode: a chmod afterwards would leave a gap."""
        previous = os.umask(0o777 & ~self._socket_mode)
        try:
            yield
        finally:
            os.umask(previous)

    def rotate(self, warm_workers: Sequence[int]) -> None:
        """Points each PATH at the next warm worker, so that plain gRPC clients spread out too."""
        if not warm_workers:
            return
        worker = warm_workers[next(self._turns) % len(warm_workers)]
        for path in self._grpc:
            if isinstance(path, Path):
                target, staging = _worker_path(path, worker), Path(f"{path}.new")
                with contextlib.suppress(FileNotFoundError):  # The worker has only just died.
                    if not (path.exists() and path.samefile(target)):
                        staging.unlink(missing_ok=True)
                        _link(staging, target)
                        staging.replace(path)

    def _announce(self, address: TcpAddress | Path) -> str:
        if isinstance(address, Path):
            return f"unix:{address}"
        if address.is_public:
            self.public.append(str(address))
        return str(address)

    def _hold_port(self, address: TcpAddress) -> TcpAddress:
        # Without SO_REUSEPORT first: with it, the bind would succeed and take a share of another's traffic.
        with _bind(address, socket.SO_REUSEADDR) as probe:
            address = TcpAddress(*probe.getsockname()[:2])
        # The holder never listens. It fails other servers' probes while no worker does.
        try:
            self.enter_context(_bind(address, socket.SO_REUSEPORT))
        except OSError:  # Another program's closed connections still linger on the port.
            self.enter_context(_bind(address, socket.SO_REUSEPORT, socket.SO_REUSEADDR))
        return address

    def _claim_path(self, path: Path, worker_paths: list[Path]) -> None:
        lock_path = Path(f"{path}.lock")
        lock = self.enter_context(lock_path.open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(errno.EADDRINUSE, "locked") from None
        self.callback(lock_path.unlink, missing_ok=True)
        for socket_path in (path, *worker_paths):
            _remove_if_stale(socket_path)
            self.callback(socket_path.unlink, missing_ok=True)


def _worker_path(path: Path, worker: int) -> Path:
    return Path(f"{path}.{worker}")


def _link(path: Path, target: Path) -> None:
    try:
        path.hardlink_to(target)
    except OSError:  # Some file systems have no hard links.
        target.stat()
        path.symlink_to(target.name)


def _bind(address: TcpAddress, *options: int) -> socket.socket:
    choices = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    family, _, protocol, _, resolved = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
    bound = socket.socket(family, socket.SOCK_STREAM, protocol)
    try:
        for option in options:
            bound.setsockopt(socket.SOL_SOCKET, option, 1)
        bound.bind(resolved)
    except OSError:
        bound.close()
        raise
    return bound


def _remove_if_stale(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_socket():
        raise StartupError(f"{path} exists and is not a socket; remove it, or choose another path")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "listening")
    path.unlink()


@contextlib.contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise StartupError(f"{address} has no valid host name; check its spelling") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"{address} is given twice or in use by another server; stop it, or choose another address"
            ) from None
        raise StartupError(
            f"cannot listen on {address}: {error.strerror}; choose a local address or a writable folder"
        ) from None
