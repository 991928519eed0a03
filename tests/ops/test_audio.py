"""AudioSpectrogram and Mfcc."""

import numpy as np
import pytest

from front_ends import cepstrum, keyword_features, spectrogram
from host_tester import error_test, host_test, refusal_test, run_on_host
from judging import judge
from tester import Case, table_test
from tflgpu_core.errors import OperandError
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.reader import read_model


def framed(shape, *arguments, **options):
    return lambda m: spectrogram(m, m.input(shape), *arguments, **options)


def mfcc(shape=(2, 3, 257), rate=16000, at_run_time=False, lowest=0, **options):
    def build(m):
        return cepstrum(m, m.input(shape), m.input((1,), "int32") if at_run_time else rate, **options)

    def inputs(rng):
        power = np.float32(10 ** rng.uniform(-3, 3, shape))
        power[..., 0] = lowest
        return [power, np.int32([rate])][: 1 + at_run_time]

    return Case(build, inputs)


test_on_the_device = table_test(
    {
        "spectrogram": framed((700, 2), 200, 160),
        "mfcc": mfcc(),
        "a rate at run time": mfcc((1, 3, 65), 22050, at_run_time=True, bands=10, count=7),
    }
)

test_spectrograms = host_test(
    {
        **{f"window {window}": framed((2100, 1), window, 301) for window in (2, 3, 64, 65, 480, 1024, 2100)},
        "magnitudes": framed((100, 3), 30, 7, squared=False),
        "every sample": framed((20, 2), 8, 1),
        "a stride beyond the end": framed((20, 2), 8, 1 << 30),
    }
)

test_coefficients = host_test(
    {
        **{f"{rate} Hz": mfcc(rate=rate) for rate in (8000, 11025, 44100)},
        **{f"{rate} Hz at run time": mfcc(rate=rate, at_run_time=True) for rate in (1, 7990, 48000)},
        "just too low a rate": mfcc(rate=7968),
        "just high enough a rate": mfcc(rate=7969),
        "a limit between two bins": mfcc((1, 2, 129), 12800, lower=125, upper=3000, bands=20),
        "from zero": mfcc(lower=0, upper=8000),
        "float limits": mfcc(lower=20.9, upper=3999.9),
        "empty bands": mfcc((1, 2, 33), count=40),
        "one band": mfcc(bands=1, count=1),
        "a negative bin that is not used": mfcc(lowest=-1),
        "silence": Case(mfcc().build, lambda rng: [np.zeros((2, 3, 257), "float32")]),
    }
)


def with_options(options):
    return lambda m: m.custom("AudioSpectrogram", m.input((64, 1)), options=options)


test_errors = error_test(
    {
        "not 1 and 4": framed((64, 1), 1, 4),
        "not 8 and 0": framed((64, 1), 8, 0),
        "must have rank 2": framed((64,), 8, 4),
        "option window_size must be a finite number": framed((64, 1), [8], 4),
        "option stride must be a finite number": framed((64, 1), 8, np.inf),
        "are not a FlexBuffers map": with_options(b""),
        "not a FlexBuffers map": with_options(bytes([200, 36, 1])),
        "4000 and 4000 Hz, make no band": mfcc(lower=4000).build,
        "4 filterbank channels cannot give 13": mfcc(bands=4).build,
        "at least 2 bins": mfcc((1, 2, 1)).build,
        "must be int32, not float32": mfcc(rate=16000.0).build,
        "past the limit": mfcc(bands=1 << 30).build,
    }
)
test_refusals = refusal_test({"its sample rate is not positive": mfcc(rate=0).build})


def test_a_sound_shorter_than_the_window_has_no_frames(m):
    result = framed((5, 2), 8, 4)(m)
    assert make_plan(read_model(m.build(result))).scope.shape(result.index) == (2, 0, 5)


def test_a_rate_of_zero_stops_the_run(m):
    case = mfcc(rate=0, at_run_time=True)
    with pytest.raises(OperandError, match="its sample rate is not positive"):
        run_on_host(m.build(case.build(m)), case.inputs(np.random.default_rng(0)))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_power_spectrum_beyond_halves_is_validated_at_a_real_rate(m, device, precision):
    loud = m.op("MUL", m.input((1000, 1)), 1000.0)
    content = m.build(keyword_features(m, loud, m.input((1,), "int32")))
    verdict = judge(content, device, precision=precision, op_by_op=True)
    assert (verdict.status, verdict.hazards) == ("passed", []), verdict.message
    assert not any(row.nearly_constant for row in verdict.comparisons if row.place.role == "output")
