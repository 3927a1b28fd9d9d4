"""`make fleet`: Redis, S3, the orchestrator, workers and the monitor, on this machine's loopback.

Its store is thrown away when it ends.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import servers


def start(
    folder: Path, name: str, arguments: list[str], environment: dict[str, str]
) -> subprocess.Popen[bytes]:
    with (folder / f"{name}.log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "fidfleet", *arguments],
            env=os.environ | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C comes to this script, which ends them in order
        )


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(15)
    process.kill()
    process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the workers.")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--port", type=int, default=9310, help="of the monitor")
    options, worker_options = parser.parse_known_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    folder = Path(".fleet")
    folder.mkdir(mode=0o700, exist_ok=True)
    with suppress(KeyboardInterrupt), ExitStack() as running:
        data = Path(running.enter_context(tempfile.TemporaryDirectory(dir=folder))).absolute()
        redis, s3 = servers.Redis(data / "redis"), servers.S3(data / "s3")
        for server in (redis, s3):
            running.callback(server.kill)
            server.start()
        settings = s3.environment | {
            "FIDFLEET_STORE": f"s3://{s3.bucket}/store",
            "FIDFLEET_BROKER": redis.url,
        }
        services = {
            "monitor": ["monitor", "--port", str(options.port)],
            "orchestrator": ["orchestrator"],
            **{f"worker-{n}": ["worker", *worker_options] for n in range(1, options.workers + 1)},
        }
        cores = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // max(1, options.workers)))}
        processes = {"redis": redis.process, "s3": s3.process}
        for name, arguments in services.items():
            processes[name] = process = start(folder, name, arguments, settings | cores)
            running.callback(stop, process)
        (folder / "env").write_text(
            "".join(f"export {k}={shlex.quote(v)}\n" for k, v in settings.items())
        )
        running.callback((folder / "env").unlink)
        print(*(f"{name:13} process {p.pid}" for name, p in processes.items() if p), sep="\n")
        print(f"\nThe monitor is at http://127.0.0.1:{options.port}/ and logs are in {folder}/.")
        print(
            f"In another terminal: . {folder}/env && fidfleet status\nCtrl-C ends it all.",
            flush=True,
        )
        while True:
            time.sleep(1)
            for name in [name for name, p in processes.items() if p and p.poll() is not None]:
                print(f"{name} has ended.", flush=True)
                del processes[name]


if __name__ == "__main__":
    main()
