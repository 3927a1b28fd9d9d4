"""Redis and an S3 server as local processes, on loopback, for `make fleet` and the tests."""

import os
import random
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import boto3
import redis
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

_INSTALLED = Path(__file__).resolve().parent.parent / ".servers" / "bin"
_GRPC_OFFSET = 10_000  # SeaweedFS also binds each of its ports plus this


def program(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path=_INSTALLED)
    if found is None:
        raise RuntimeError(f"{name} is not on the PATH. Install it with `make servers`.")
    return found


def free_ports(count: int) -> list[int]:
    """Below the range that the system gives to outgoing connections, so that they stay free."""
    while True:
        first = random.SystemRandom().randrange(12_000, 22_000)
        ports = list(range(first, first + count))
        try:
            with ExitStack() as held:
                for port in ports + [port + _GRPC_OFFSET for port in ports]:
                    held.enter_context(socket.socket()).bind(("127.0.0.1", port))
        except OSError:
            continue
        return ports


class Server:
    """A process that can be killed and started again on the same ports and files."""

    def __init__(self, folder: Path, command: list[str], environment: dict[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._command, self._environment = folder, command, environment
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=self.folder,
                env=os.environ | self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that Ctrl-C reaches only the program that owns it
            )

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def wait_for(self, attempt: Callable[[], object]) -> None:
        deadline = time.monotonic() + 120
        while True:
            try:
                attempt()
                return
            except (redis.RedisError, BotoCoreError, ClientError, OSError) as error:
                if (
                    not self.process
                    or self.process.poll() is not None
                    or time.monotonic() > deadline
                ):
                    self.kill()
                    raise RuntimeError(f"See {self.folder / 'server.log'}") from error
                time.sleep(0.1)


class Redis(Server):
    """It saves nothing, so it comes back empty."""

    def __init__(self, folder: Path, settings: str = "") -> None:
        (self.port,), password = free_ports(1), secrets.token_hex(16)
        self.url = f"redis://:{password}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, socket_timeout=5, retry=None)
        super().__init__(folder, [program("redis-server"), "redis.conf"], {})
        file = folder / "redis.conf"
        file.touch(mode=0o600)
        file.write_text(
            f'bind 127.0.0.1\nport {self.port}\nsave ""\nrequirepass {password}\n{settings}'
        )

    def start(self) -> None:
        super().start()
        self.wait_for(self.client.ping)


class S3(Server):
    bucket = "fidfleet"

    def __init__(self, folder: Path) -> None:
        self.port, master, volume, filer = free_ports(4)
        keys = {"AWS_ACCESS_KEY_ID": "fidfleet", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}
        self.environment = keys | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            region_name="us-east-1",
            aws_access_key_id=keys["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=keys["AWS_SECRET_ACCESS_KEY"],
            config=Config(retries={"total_max_attempts": 1}, read_timeout=20),
        )
        options = (
            "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false "
            f"-s3 -s3.port={self.port} -s3.port.iceberg=0 -master.port={master} "
            f"-volume.port={volume} -filer.port={filer} "
            "-filer.localSocket=filer.sock -s3.localSocket=s3.sock "
            "-master.volumeSizeLimitMB=1024 -volume.max=0 -volume.preStopSeconds=0"
        )
        super().__init__(folder, [program("weed"), *options.split()], keys)

    def start(self) -> None:
        super().start()
        self.wait_for(self._accept_a_write)

    def _accept_a_write(self) -> None:
        if self.bucket not in {each["Name"] for each in self.client.list_buckets()["Buckets"]}:
            self.client.create_bucket(Bucket=self.bucket)
        self.client.put_object(Bucket=self.bucket, Key="ready", Body=bytes(4096))
