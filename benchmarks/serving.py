"""`calitune serve` on loopback, beside `Predictor` in one process: speed, fairness and memory."""

import io
import re
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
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
from calitune.prediction.server.limits import Limits

BACKBONE = "timm:resnet18.a1_in1k"
CLIENTS = 8
REQUESTS, WARM_UP = 10_000, 1_000  # for memory
FILES = {64: 512, 224: 80}  # by the side of the images
FORM_FILES, UPLOADS = 100, 64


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

    def ask(self, path: str, body: bytes | None = None, kind: str = "") -> tuple[int, bytes]:
        """The status and the answer, on a connection of its own."""
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST" if body else "GET", path, body, {"Content-Type": kind})
            response = connection.getresponse()
            return response.status, response.read()

    def held_megabytes(self) -> float:
        found = re.search(rb"^calitune_held_bytes (\S+)", self.ask("/metrics")[1], re.MULTILINE)
        assert found
        return float(found[1]) / 1e6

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
    with serving(large / "bundle") as server:  # a new one, which has no freed memory to reuse
        beside_a_form(server, contents)
        beside_stalled_uploads(server, contents[0])
        largest_uploads(server, contents[0])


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


def singles(what: str, server: Server, content: bytes, goes_on: Callable[[int], bool]) -> None:
    """Post one file after another while `goes_on(number sent)`, and show how they fared."""
    statuses: list[int] = []
    times = []
    while goes_on(len(statuses)) or not statuses:
        start = time.perf_counter()
        statuses.append(server.ask("/predict", content)[0])
        times.append(1000 * (time.perf_counter() - start))
    detail = f"{len(times)} sent; median {median(times):.0f} ms, slowest {max(times):.0f} ms"
    show(f"single requests answered beside {what}", statuses.count(200) / len(times), detail, 1)


def beside_a_form(server: Server, contents: Sequence[bytes]) -> None:
    part = b'--edge\r\nContent-Disposition: form-data; name="f"; filename="a.jpg"\r\n\r\n%b\r\n'
    form = b"".join(part % contents[i % len(contents)] for i in range(FORM_FILES)) + b"--edge--"
    singles("nothing", server, contents[0], lambda sent: sent < 20)
    with ThreadPoolExecutor(1) as client:
        answer = client.submit(server.ask, "/predict", form, "multipart/form-data; boundary=edge")
        singles(f"a form of {FORM_FILES} files", server, contents[0], lambda _: not answer.done())
    assert answer.result()[0] == 200


def beside_stalled_uploads(server: Server, content: bytes) -> None:
    with ExitStack() as stack:
        for _ in range(UPLOADS):
            connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", server.port)))
            stated = {"Content-Length": str(int(Limits.megabytes * 1e6))}
            connection.request("POST", "/predict", bytes(100_000), stated)
        singles(f"{UPLOADS} stalled uploads", server, content, lambda sent: sent < 20)


def largest_uploads(server: Server, content: bytes) -> None:
    """First a small image padded to the limit, which shows the uploads' memory without decoding."""
    size = int(Limits.megabytes * 1e6)
    side = int((size / 3) ** 0.5) - 1
    Image.new("RGB", (side, side)).save(bitmap := io.BytesIO(), "BMP")
    at_once("padded", server, content.ljust(size, b"\0"), content)
    at_once(f"{side} px bitmap", server, bitmap.getvalue(), content)


def at_once(kind: str, server: Server, large: bytes, small: bytes) -> None:
    before, start = server.process.memory_info().rss, time.perf_counter()
    held, resident = 0.0, before
    with ThreadPoolExecutor(UPLOADS + 1) as clients:
        answers = [clients.submit(server.ask, "/predict", large) for _ in range(UPLOADS)]

        def goes_on(_: int = 0) -> bool:
            return not all(answer.done() for answer in answers)

        others = clients.submit(singles, f"{UPLOADS} {kind} uploads", server, small, goes_on)
        while goes_on():
            held = max(held, server.held_megabytes())
            resident = max(resident, server.process.memory_info().rss)
            time.sleep(0.01)
        others.result()
    statuses = dict(Counter(answer.result()[0] for answer in answers))
    detail = (
        f"the process grew by {(resident - before) / 1e6:.0f} MB; statuses {statuses} in "
        f"{time.perf_counter() - start:.0f} s"
    )
    show("most megabytes of uploads held", held, detail, most=Limits.total_megabytes)
