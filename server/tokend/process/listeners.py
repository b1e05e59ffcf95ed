"""Claims the server's addresses, before any model loads, and holds them until it exits.

A gRPC connection lasts, so each worker listens for itself, and clients can reach them all. On TCP they
share the port with SO_REUSEPORT. On a unix socket worker n listens on PATH.n, and PATH is a hard link
that the supervisor moves from one warm worker to the next. HTTP sockets are simply inherited.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tokend.errors import StartupError
from tokend.process.address import TcpAddress, parse_address
from tokend.process.socket_files import SocketFiles

_BACKLOG = 2048


@dataclass
class HttpListener:
    socket: socket.socket
    monitor_only: bool
    files: SocketFiles | None


@dataclass
class Repair:
    # The cause, by address.
    unreachable: dict[str, str]
    # Only a new process can listen on a new socket.
    workers_to_replace: set[int]


class Listeners(contextlib.ExitStack):
    def __init__(self, workers: int, socket_mode: int) -> None:
        super().__init__()
        self._workers, self._socket_mode = workers, socket_mode
        self._grpc_ports: list[TcpAddress] = []
        self._grpc_files: list[SocketFiles] = []
        self._turns = count()
        self.http: list[HttpListener] = []
        self.public: list[str] = []

    def claim_grpc(self, text: str) -> str:
        """Gives the address as clients should write it, with port 0 resolved."""
        address = parse_address(text)
        with _explained(text):
            if isinstance(address, Path):
                self._grpc_files.append(self._claim_path(address, self._workers))
            else:
                self._grpc_ports.append(address := self._hold_port(address))
        return self._announce(address)

    def claim_http(self, text: str, *, monitor_only: bool = False) -> str:
        address, files = parse_address(text), None
        with _explained(text):
            if isinstance(address, Path):
                files = self._claim_path(address, 0)
                listener = self._bind_path(address)
            else:
                listener = self.enter_context(_bind(address, socket.SO_REUSEADDR))
                address = TcpAddress(*listener.getsockname()[:2])
            # Now, since only a listening socket keeps others off the port. Early callers wait for a worker.
            listener.listen(_BACKLOG)
        self.http.append(HttpListener(listener, monitor_only, files))
        return self._announce(address)

    @contextlib.contextmanager
    def binding_grpc(self, worker: int) -> Iterator[list[str]]:
        """For a worker: the addresses to listen on within the block.

        A unix socket is bound under a temporary name and then renamed to PATH.n. So it takes over from
        the process that it replaces with no gap, and survives when grpcio there unlinks what it bound.
        """
        staged = {
            Path(f"{files.path}~{os.getpid():x}"): files.of_worker(worker)
            for files in self._grpc_files
            if files.is_ours()
        }
        with self._creating_sockets():
            yield [*map(str, self._grpc_ports), *(f"unix:{path}" for path in staged)]
        for path, final in staged.items():
            path.replace(final)

    def rotate(self, warm_workers: Sequence[int]) -> None:
        """Points each PATH at the next warm worker, so that plain gRPC clients spread out too."""
        if warm_workers:
            worker = warm_workers[next(self._turns) % len(warm_workers)]
            for files in filter(SocketFiles.is_ours, self._grpc_files):
                with contextlib.suppress(OSError):  # A file is gone, which `repair` reports.
                    files.point_at(worker)

    def socket_inodes(self, worker: int) -> list[int]:
        """Of PATH.n. They change when a new process takes the worker's sockets over."""
        inodes = []
        for files in self._grpc_files:
            with contextlib.suppress(OSError):
                inodes.append(files.of_worker(worker).stat().st_ino)
        return inodes

    def repair(self, warm_workers: Sequence[int]) -> Repair:
        """For the supervisor: finds socket files that were deleted, and puts back what it can."""
        repair = Repair({}, set())
        for files, http in (
            *((files, None) for files in self._grpc_files),
            *((http.files, http) for http in self.http if http.files),
        ):
            try:
                files.keep_claim()
                if http is None:
                    missing = {worker for worker in warm_workers if not files.of_worker(worker).is_socket()}
                elif files.path.is_socket():
                    missing = set()
                else:
                    missing = set(range(self._workers))
                    deleted, http.socket = http.socket, self._bind_path(files.path)
                    http.socket.listen(_BACKLOG)
                    deleted.close()
            except OSError as error:
                repair.unreachable[f"unix:{files.path}"] = error.strerror or str(error)
                continue
            if missing:
                repair.unreachable[f"unix:{files.path}"] = "a socket file was deleted"
                repair.workers_to_replace |= missing
        return repair

    @contextlib.contextmanager
    def _creating_sockets(self) -> Iterator[None]:
        """Socket files are created with their mode: a chmod afterwards would leave a gap."""
        previous = os.umask(0o777 & ~self._socket_mode)
        try:
            yield
        finally:
            os.umask(previous)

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
        except OSError:  # Another program's closed connections are still in TIME_WAIT.
            self.enter_context(_bind(address, socket.SO_REUSEPORT, socket.SO_REUSEADDR))
        return address

    def _claim_path(self, path: Path, workers: int) -> SocketFiles:
        return self.enter_context(contextlib.closing(SocketFiles(path, workers)))

    def _bind_path(self, path: Path) -> socket.socket:
        with contextlib.ExitStack() as on_failure, self._creating_sockets():
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            self.push(on_failure.pop_all())
        return listener


def listen_on(text: str) -> socket.socket:
    """For an address that `binding_grpc` gave."""
    if text.startswith("unix:"):
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(text.removeprefix("unix:"))
    else:
        address = parse_address(text)
        assert isinstance(address, TcpAddress)
        listener = _bind(address, socket.SO_REUSEPORT, socket.SO_REUSEADDR)
    listener.listen(_BACKLOG)
    return listener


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
