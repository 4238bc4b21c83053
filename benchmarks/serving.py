"""`calitune serve` on loopback, beside `Predictor` in one process: latency, throughput, memory."""

import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

import calitune
from benchmarks.harness import ENVIRONMENT, fastest, show
from calitune.deployment.export import export_onnx

BACKBONE = "timm:resnet18.a1_in1k"
CLIENTS = 8
REQUESTS, WARM_UP = 10_000, 1_000  # for memory
FILES = {64: 512, 224: 80}  # by the side of the images


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int

    @contextmanager
    def client(self) -> Iterator[Callable[[bytes], None]]:
        """Yield a function that posts a file, on a connection that stays open."""
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:

            def post(content: bytes) -> None:
                connection.request("POST", "/predict", content)
                response = connection.getresponse()
                answer = response.read()
                assert response.status == 200, answer

            yield post

    def post_together(self, contents: Sequence[bytes]) -> None:
        def post_part(first: int) -> None:
            with self.client() as post:
                for content in contents[first::CLIENTS]:
                    post(content)

        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(post_part, range(CLIENTS)))

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system


def main(scratch: Path) -> None:
    small, large = (prepare(scratch, side) for side in FILES)
    export_onnx(small / "bundle", small / "model.onnx")
    for model in (small / "bundle", small / "model.onnx", large / "bundle"):
        print(f"  {model.name} of ResNet-18 at {model.parent.name} px:")
        folder = model.with_name("images")
        contents = [file.read_bytes() for file in folder.iterdir()]
        predictor = calitune.Predictor(model)
        with serving(model) as server:
            latency(server, predictor, contents[: len(contents) // 2])
            throughput(server, predictor, folder, contents)
            if model == small / "bundle":
                memory(server, contents)


def prepare(scratch: Path, side: int) -> Path:
    """A folder with a bundle, and with JPEG files of its size."""
    folder = scratch / str(side)
    noise = np.random.default_rng(0).integers(256, size=(FILES[side], 16, 16, 3), dtype=np.uint8)
    np.savez(scratch / "train.npz", images=noise[:80], labels=np.arange(80) % 2)
    params = {"model.backbone": BACKBONE, "data.image_size": side, "finetune.epochs": 0}
    calitune.fit(scratch / "train.npz", folder, params)
    (folder / "images").mkdir()
    for number, pixels in enumerate(noise):
        Image.fromarray(pixels).resize((side, side)).save(folder / f"images/{number}.jpg")
    return folder


@contextmanager
def serving(model: Path) -> Iterator[Server]:
    command = ["calitune", "serve", str(model), "--port", "0"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            port = process.stdout.readline().rpartition(":")[2].split()[0]
            yield Server(psutil.Process(process.pid), int(port))
        finally:
            process.terminate()


def latency(server: Server, predictor: calitune.Predictor, contents: Sequence[bytes]) -> None:
    def milliseconds(predict: Callable[[bytes], object]) -> float:
        times = []
        for content in contents:
            start = time.perf_counter()
            predict(content)
            times.append(time.perf_counter() - start)
        return 1000 * median(times)

    # Not interleaved, since the threads of one process spin for a while after its work is done.
    direct = milliseconds(predictor.predict_one)
    with server.client() as post:
        served = milliseconds(post)
    detail = f"medians of {served:.1f} and {direct:.1f} ms"
    show("milliseconds more than predict_one", served - direct, detail, most=3)


def throughput(
    server: Server, predictor: calitune.Predictor, folder: Path, contents: Sequence[bytes]
) -> None:
    rounds, count = 2, len(contents)
    own_before, servers_before = time.process_time(), server.cpu_seconds()
    [direct] = fastest(lambda: list(predictor.predict(folder)), rounds=rounds)
    own = time.process_time() - own_before
    [served] = fastest(lambda: server.post_together(contents), rounds=rounds)
    servers = server.cpu_seconds() - servers_before
    detail = (
        f"{count / served:.0f} against {count / direct:.0f} images a second, at "
        f"{1000 * servers / count / rounds:.1f} against {1000 * own / count / rounds:.1f} ms of CPU"
    )
    show(f"throughput of {CLIENTS} clients, to a folder's", direct / served, detail, least=0.8)


def memory(server: Server, contents: Sequence[bytes]) -> None:
    def megabytes_after(requests: int) -> float:
        server.post_together([contents[number % len(contents)] for number in range(requests)])
        return server.process.memory_info().rss / 1e6

    before, after = megabytes_after(WARM_UP), megabytes_after(REQUESTS)
    detail = f"{after:.0f} MB after {REQUESTS:,} more requests, {before:.0f} MB before"
    show("growth of memory", after / before, detail, most=1.02)
