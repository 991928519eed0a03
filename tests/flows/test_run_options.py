"""What a run makes of its options, and which of them a resumed run keeps."""

from datetime import UTC, datetime

from tflgpu_flows._store import Store
from tflgpu_flows.commands._run import _split_devices
from tflgpu_flows.runs._config import resolve_config
from tflgpu_flows.runs._resume import find_resumable


def test_a_folder_s_name_need_not_be_utf_8():
    assert resolve_config([], {"out": "caf\udce9"}).out == "caf\udce9"


def test_a_choice_that_is_repeated_runs_once():
    assert resolve_config([], {"precisions": ["fp16", "fp32", "FP16"]}).precisions == ["fp16", "fp32"]


def test_a_login_in_the_address_is_not_stored():
    assert '"sftp://host/a@b"' in resolve_config([], {"out": "sftp://me:secret@host/a@b"}).as_json()


def test_a_device_s_name_keeps_its_commas():
    name = "llvmpipe (LLVM 15.0.6, 256 bits)"
    assert _split_devices(f"0, {name},gpu") == ["0", name, "gpu"]


def test_a_resumed_run_keeps_its_cluster_gate_and_model_folder(tmp_path):
    out, run_id = {"out": str(tmp_path)}, "20260101T020000Z-ab12cd"
    first = resolve_config([], out | {"dask": "tcp://127.0.0.1:1", "gated": True, "model_folder": tmp_path})
    row = {"run_id": run_id, "started_at": datetime.now(UTC), "config_json": first.as_json()}
    Store(tmp_path).write("runs", run_id, [row])
    assert find_resumable([], out)[0] == first
    assert not find_resumable([], out | {"dask": ""})[0].dask
