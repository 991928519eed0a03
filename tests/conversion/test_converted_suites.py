"""Real models, in and beside the folder that TFLGPU_TEST_ZOO names."""

import os
from pathlib import Path

import pytest

from adapter import adapter_or_skip
from conversion.converting import converted, faults_of, rewritten
from tflgpu_core.tflite.reader import read_model

ZOO = os.environ.get("TFLGPU_TEST_ZOO")
pytestmark = pytest.mark.slow


def models_in(folder):
    return {path.stem: path for path in sorted(Path(ZOO).parent.glob(f"{folder}/*.tflite"))} if ZOO else {}


SMALL, PUBLIC = models_in("cases") | models_in("exported"), models_in("zoo/models")
WITHOUT_CURE = ("op_dynamic_shapes", "planestrike", "temperature_lstm")
PROVED = ("dtln_fused_lstm_int8", "keyword_svdf_int8", "kws_dscnn_int16x8", "wakeword_okay_nabu_stream_int8")


@pytest.mark.parametrize("name", [*SMALL, *sorted(PUBLIC.keys() & {*PROVED})])
def test_it_comes_back_whole_and_right(name):
    result = converted((SMALL | PUBLIC)[name], adapter_or_skip(), adapt_io=name == "add_rank5")
    assert result.is_whole and result.after.outcome == "right", result.message


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() & {"micro_speech_int8", "mlperf_resnet8_int8"}))
def test_a_wrong_int8_model_comes_back_right_and_as_small(name):
    result = converted(PUBLIC[name], adapter_or_skip())
    assert (result.before.outcome, result.after.outcome, result.status) == ("wrong", "right", "converted")
    assert result.after.file_bytes < 1.1 * result.before.file_bytes
    assert "FLOAT32" not in {tensor.type for tensor in read_model(result.content).subgraphs[0].tensors}


@pytest.mark.parametrize("name", [name for name in PUBLIC if not name.startswith((*WITHOUT_CURE, "visqol"))])
def test_the_profile_finds_nothing_in_the_rewritten_zoo(name):
    draft, file = rewritten(PUBLIC[name])
    assert faults_of(draft) == []
    assert rewritten(file.content)[1].content == file.content
