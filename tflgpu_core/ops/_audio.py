"""TensorFlow's audio front end: a spectrogram, and its mel-frequency cepstral coefficients."""

from __future__ import annotations

import math

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.expr import Expr, Iota, call, select
from tflgpu_core.ops._fourier import fourier_sums, parts_of
from tflgpu_core.ops._windows import real_input
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import scalar
from tflgpu_core.ops.registry import lowers
from tflgpu_core.tflite.custom_options import OptionMap
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, INT64, View

_MEL_CORNER = 700  # In hertz. Mels are in proportion to log(corner + frequency).
_LEAST_ENERGY = 1e-12
_HIGHEST_FREQUENCY = 2**24  # Floats hold every whole number up to here.
_BYTES_PER_COSINE = 24  # While a table of them is worked out.


@lowers("AudioSpectrogram", custom=True)
def audio_spectrogram(op: Op) -> Expr:
    """From [samples, channels] to [channels, frames, bins], through a periodic Hann window."""
    x, builder, options = real_input(op, 0, rank=2), op.builder, OptionMap(op.operator.custom_options)
    window, stride = options.integer("window_size"), options.integer("stride")
    if window < 2 or stride < 1:
        raise InvalidModelError(
            f"its window_size must be at least 2 and its stride at least 1, not {window} and {stride}"
        )
    (samples, channels), length = x.shape, 1 << (window - 1).bit_length()
    frames, bins = max((samples - window) // stride + 1, 0), length // 2 + 1
    if not frames * channels:
        return builder.full((channels, frames, bins), 0, FLOAT32)
    builder.pay(memory=_BYTES_PER_COSINE * window)
    hann = builder.constant(np.sin(np.pi * np.arange(window) / window) ** 2, FLOAT32)
    view = View(0, (1, min(stride, samples) * channels, channels))
    tapered = builder.compute(builder.strided(x, (channels, frames, window), view) * hann)
    sums = fourier_sums(builder, tapered.reshape(channels * frames, 1, window), length, bins)
    real, imag = parts_of(builder, sums)
    power = real * real + imag * imag
    result = power if options.integer("magnitude_squared") else call("sqrt", power)
    return builder.compute(result).reshape(channels, frames, bins)


@lowers("Mfcc", custom=True)
def mfcc(op: Op) -> Expr:
    """Takes a power spectrogram, and its sample rate, which may arrive at run time."""
    power, builder, options = real_input(op, 0, rank=3), op.builder, OptionMap(op.operator.custom_options)
    lower, upper = (options.integer(f"{end}_frequency_limit") for end in ("lower", "upper"))
    bands, count = options.integer("filterbank_channel_count"), options.integer("dct_coefficient_count")
    rate, bins = scalar(op, 1), power.shape[-1]
    if rate.dtype != INT32:
        raise InvalidModelError(f"its sample rate must be int32, not {rate.dtype}")
    if bins < 2:
        raise InvalidModelError(f"its spectrogram must have at least 2 bins, not {bins}")
    if not 0 <= lower < upper <= _HIGHEST_FREQUENCY:
        raise InvalidModelError(f"its frequency limits, {lower} and {upper} Hz, make no band")
    if not 1 <= count <= bands:
        raise InvalidModelError(f"{bands} filterbank channels cannot give {count} DCT coefficients")
    op.forbid(rate <= 0, "its sample rate is not positive")
    builder.pay(memory=_BYTES_PER_COSINE * bands * count)
    dct = math.sqrt(2 / bands) * np.cos(np.outer(np.arange(bands) + 0.5, np.arange(count)) * np.pi / bands)

    # Frequencies times the FFT length are whole numbers, so the bins that count are found exactly.
    step, length = rate.cast(INT64), 2 * (bins - 1)
    scaled = builder.compute(Iota((bins,), INT64) * step)
    is_used = call("and", scaled * 2 - step > 2 * lower * length, scaled <= upper * length)
    filters = _mel_filters(scaled.reshape(bins, 1).cast(FLOAT32) / length, lower, upper, bands)
    amplitudes = builder.compute(select(is_used, call("sqrt", power), 0))
    energies = builder.matmul(amplitudes, builder.compute(filters))
    logarithms = builder.compute(call("log", call("max", energies, _LEAST_ENERGY)))
    # The CPU gives zeros if the upper limit lies a whole bin or more beyond the spectrogram.
    return select(step * bins > upper * length, builder.matmul(logarithms, builder.constant(dct, FLOAT32)), 0)


def _mel_filters(frequencies: Expr, lower: int, upper: int, bands: int) -> Expr:
    """Triangles that are evenly spaced in mels. Each reaches to the peaks of its neighbours."""
    spacing = math.log((_MEL_CORNER + upper) / (_MEL_CORNER + lower)) / (bands + 1)
    below_upper = call("log", (_MEL_CORNER + upper) / (frequencies + _MEL_CORNER)) / spacing
    return call("max", 1 - call("abs", below_upper - (bands - Iota((bands,))).cast(FLOAT32)), 0)
