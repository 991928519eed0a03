"""Builds the custom ops that stand in front of a model's layers: audio features, and MediaPipe's crops."""

from flatbuffers import flexbuffers


def _options(**options):
    builder = flexbuffers.Builder()
    with builder.Map():
        for key, value in options.items():
            builder.Key(key)
            (builder.TypedVectorFromElements if isinstance(value, list) and value else builder.Add)(value)
    return bytes(builder.Finish())


def spectrogram(m, sound, window, stride, squared=True):
    options = _options(window_size=window, stride=stride, magnitude_squared=squared)
    return m.custom("AudioSpectrogram", sound, options=options)


def cepstrum(m, power, rate, lower=20, upper=4000, bands=40, count=13):
    options = _options(
        lower_frequency_limit=lower,
        upper_frequency_limit=upper,
        filterbank_channel_count=bands,
        dct_coefficient_count=count,
    )
    return m.custom("Mfcc", power, rate, options=options)


def keyword_features(m, sound, rate=16000):
    return cepstrum(m, spectrogram(m, sound, 480, 160), rate)


def crop_around(
    m, landmarks, subset=(0, 2, 3), ends=(1, 4), angle=0.0, scale=(1.5, 1.25), size=(5, 7), version=2
):
    """`scale` and `size` have the width first."""
    options = _options(
        subset_idxs=list(subset),
        left_rotation_idx=ends[0],
        right_rotation_idx=ends[1],
        target_rotation_radians=angle,
        scale_x=scale[0],
        scale_y=scale[1],
        output_width=size[0],
        output_height=size[1],
    )
    return m.custom("Landmarks2TransformMatrix", landmarks, options=options, version=version, shape=(1, 4, 4))


def cropped(m, image, matrix, size=(5, 7)):
    options, shape = _options(output_width=size[0], output_height=size[1]), (1, *size[::-1], image.shape[-1])
    return m.custom("TransformTensorBilinear", image, matrix, options=options, version=2, shape=shape)


def mapped_back(m, landmarks, matrix):
    return m.custom("TransformLandmarks", landmarks, matrix, version=2, shape=landmarks.shape)


def attention(m):
    """Crops an image around landmarks, finds points in the crop, and maps them back."""
    image, shape = m.input((1, 12, 10, 2)), (1, 6, 3)
    matrix = crop_around(m, m.op("ADD", m.input(shape), m.random(shape, low=0, high=10), shape=shape))
    return mapped_back(m, m.op("RESHAPE", cropped(m, image, matrix), [1, 35, 2], shape=(1, 35, 2)), matrix)
