"""Other tools read a table as fast as they can while runs write it, on disk and in S3."""

import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import fsspec
import httpx
import pandas as pd
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from tflgpu_flows.results import store as store_module
from tflgpu_flows.results.store import Store

JOBS = 4


class Writer:
    """Numbers its rows from 0, and writes each twice, as a check and its benchmark do."""

    def __init__(self, address):
        self.store, self.stopping = Store(address), threading.Event()
        self.stored = self.endings = 0  # `endings` is odd during a run's last checkpoint.
        self.store.prepare(["models"])

    def write(self):
        while not self.stopping.is_set():
            run_id = f"20260101T000000Z-{self.stored:06}"
            for job in range(JOBS):
                for message in ("checked", "timed"):
                    row = {"run_id": run_id, "total_ops": self.stored, "message": message}
                    self.store.write("models", f"{run_id}-{job:06}", [row])
                self.stored += 1
            self.endings += 1
            self.store.compact(run_id)
            self.endings += 1


def race(address, read, runs, refusal=()):
    """A reader that opens a file twice may raise `refusal`, but only while a run ends."""
    writer, counts = Writer(address), set()
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(writer.write)
        try:
            while not writing.done() and (writer.stored < runs * JOBS or len(counts) < 3):
                stored, endings = writer.stored, writer.endings
                try:
                    numbers = sorted(read())
                except refusal:
                    assert endings % 2 or endings != writer.endings
                    continue
                assert len(set(numbers)) == len(numbers) and numbers[:stored] == list(range(stored))
                counts.add(len(numbers))
        finally:
            writer.stopping.set()
        writing.result()
    assert sorted(read()) == list(range(writer.stored))


@pytest.fixture(autouse=True)
def every_checkpoint(monkeypatch):
    monkeypatch.setattr(store_module, "_CHECKPOINT_SECONDS", 1e9)


@pytest.fixture(scope="module")
def s3():
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_ENDPOINT_URL": endpoint}
    settings |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "*"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        httpx.put(f"{endpoint}/bucket").raise_for_status()
        yield endpoint
    server.stop()


def test_pandas_on_disk(tmp_path):
    race(tmp_path, lambda: pd.read_parquet(tmp_path / "models", columns=["total_ops"]).total_ops, runs=3)


def test_duckdb_on_disk(tmp_path):
    query = f"SELECT total_ops FROM '{tmp_path}/models/*.parquet'"
    race(tmp_path, lambda: duckdb.sql(query).df().total_ops, runs=3, refusal=duckdb.Error)


@pytest.mark.slow
def test_arrow_in_s3(s3):
    system = pyarrow.fs.S3FileSystem(endpoint_override=s3, access_key="test", secret_key="test")

    def read():
        return pd.read_parquet("bucket/arrow/models", columns=["total_ops"], filesystem=system).total_ops

    race("s3://bucket/arrow", read, runs=1, refusal=(OSError, pyarrow.ArrowInvalid))


@pytest.mark.slow
def test_s3fs_refuses_a_file_that_was_replaced_under_it_and_reads_it_the_next_time(s3):
    options, run_id = {"endpoint_url": s3, "use_listings_cache": False}, "20260101T000000Z-abcdef"
    (store := Store("s3://bucket/s3fs")).write("models", f"{run_id}-000000", [{"total_ops": 0}])
    with fsspec.open(store.locate(f"models/{run_id}.parquet"), **options) as file:
        store.write("models", f"{run_id}-000001", [{"total_ops": 1}])
        with pytest.raises(OSError, match="no longer exists"):
            pq.read_table(file)
    assert pd.read_parquet(store.locate("models"), storage_options=options).total_ops.tolist() == [0, 1]
