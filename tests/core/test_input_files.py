"""The user's own arrays, pictures and sounds as inputs."""

import pickle
import wave

import numpy as np
import pytest
import soundfile
from PIL import Image

from models import ModelBuilder
from tflgpu_core._errors import UsageError
from tflgpu_core.planning._plan import make_plan
from tflgpu_core.tflite._reader import read_model
from tflgpu_core.validation._input_spec import InputSpec
from tflgpu_core.validation._inputs import make_steps

COLOUR = np.array([255, 51, 0])


def feed(paths, shape, dtype="float32", quant=None, count=1, **fields):
    """What a model's only input gets, with the steps as axis 0."""
    m = ModelBuilder()
    plan = make_plan(read_model(m.build(m.input(shape, dtype, quant=quant, name="x"))))
    spec = InputSpec(files=tuple(paths) if isinstance(paths, list) else (paths,), **fields)
    steps = [array for (array,) in make_steps(plan, 0, count, [spec])]
    assert all((a.shape, a.dtype, a.flags.c_contiguous) == (shape, dtype, True) for a in steps)
    return np.array(steps)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif path.suffix == ".npy":
            np.save(path, content)
        elif path.suffix == ".npz":
            np.savez(path, **content)
        else:
            Image.fromarray(content).save(path)
        return path

    return save


def test_an_extra_axis_and_more_files_are_steps_which_start_again(save):
    paths = [save("a.npy", np.arange(4.0).reshape(2, 2)), save("b.npy", [8, 9])]
    assert feed(paths, (1, 2), count=4).ravel().tolist() == [0, 1, 2, 3, 8, 9, 0, 1]
    assert feed(save("c.npy", np.array([5, 6], ">i8")), (), "int32", count=2).tolist() == [5, 6]


def test_floats_are_quantised_and_integers_are_stored_values(save):
    assert feed(save("a.npy", [-0.25, 1.0, 99.0]), (3,), "int8", (0.5, 3)).tolist() == [[2, 5, 127]]
    assert feed(save("b.npy", [-1, 1, 99]), (3,), "int8", (0.5, 3)).tolist() == [[-1, 1, 99]]


def test_an_archive_feeds_the_inputs_that_it_names(m, save):
    plan = make_plan(read_model(m.build(*(m.input((1,), name=name) for name in "abcd"), signature="s")))
    path = save("all.npz", {"d": [4], "in1": [2], "arr_0": [1]})
    a, b, drawn, d = np.ravel(make_steps(plan, 0, 1, [InputSpec(files=(path,))]))
    assert (a, b, d) == (1, 2, 4) and 0 < abs(drawn) < 1
    for specs, cause in [
        ([InputSpec(files=(save("typo.npz", {"e": [1]}),))], r"no input 'e'.*0 \('a' or 'in0'\)"),
        ([InputSpec("c", (path,))], "none of its arrays has the input's name; it has d, in1, arr_0"),
        ([InputSpec(range=(0, 1))], "say which input"),
        ([InputSpec(files=(path,)), InputSpec(3, range=(0, 1))], "'d'.* twice"),
    ]:
        with pytest.raises(UsageError, match=cause):
            make_steps(plan, 0, 1, specs)


@pytest.mark.parametrize(
    ("name", "content", "dtype", "cause"),
    [
        ("a.npy", np.zeros((3, 2)), "float32", r"shape is \[3, 2\], but the input's is \[2, 3\]"),
        ("a.npy", np.zeros((0, 2, 3)), "float32", "shape is"),
        ("a.npy", np.full((2, 3), 0.5), "int32", "0.5, which is no int32"),
        ("a.npy", np.full((2, 3), 300), "uint8", "300, which is no uint8"),
        ("a.npy", np.full((2, 3), 1e9), "float16", "no float16"),
        ("a.npy", np.full((2, 3), "a"), "float32", "holds <U1"),
        ("a.npy", np.full((2, 3), None), "float32", "Object arrays cannot be loaded"),
        ("a.npz", {"x": np.full((2, 3), None)}, "float32", "Object arrays cannot be loaded"),
        ("a.npy", pickle.dumps(np.zeros((2, 3))), "float32", "magic string"),
        ("a.npy", b"", "float32", "EOF"),
        ("a.npz", b"PK", "float32", "not a zip file"),
        ("a.png", b"<html>", "float32", "not a picture"),
        ("a.wav", b"RIFF", "float32", "not a WAV file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(save, name, content, dtype, cause):
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        feed(save(name, content), (2, 3), dtype)


@pytest.mark.parametrize(
    ("dtype", "quant", "fields", "expected"),
    [
        ("float32", None, {}, [1, -0.6, -1]),
        ("float32", None, {"range": (0, 1), "bgr": True}, [0, 0.2, 1]),
        ("float32", None, {"mean": (5, 1, 10), "std": (10,)}, [25, 5, -1]),
        ("uint8", None, {}, COLOUR),
        ("int32", None, {}, COLOUR),
        ("int8", (0.3, 7), {}, COLOUR - 128),
        ("int8", (0.01, -50), {"range": (0, 1)}, [50, -30, -50]),
    ],
)
def test_a_picture_is_normalised_and_quantised(save, dtype, quant, fields, expected):
    path = save("a.PNG", np.full((9, 7, 3), COLOUR, np.uint8))
    np.testing.assert_allclose(
        feed(path, (2, 4, 5, 3), dtype, quant, **fields), np.full((1, 2, 4, 5, 3), expected), 1e-6
    )


def test_a_picture_takes_the_layout_of_the_input(save, rng):
    pixels = rng.integers(0, 256, (5, 6, 3), np.uint8)
    colour, grey = save("a.bmp", pixels), save("b.png", pixels[..., 0].astype(np.uint16) * 257)
    assert np.array_equal(feed(colour, (1, 3, 5, 6), "uint8")[0, 0], pixels.transpose(2, 0, 1))
    assert np.array_equal(feed(colour, (5, 6, 4), "uint8")[0], np.dstack([pixels, np.full((5, 6), 255)]))
    for shape in (5, 6), (1, 5, 6), (1, 5, 6, 1):
        assert np.array_equal(feed(grey, shape, "uint8").squeeze(), pixels[..., 0])
    with pytest.raises(UsageError, match=r"needs a height and a width.*\[1, 30\]"):
        feed(colour, (1, 30))
    with pytest.raises(UsageError, match="mean has 2 values for 3 channels"):
        feed(colour, (5, 6, 3), mean=(1, 2))


@pytest.mark.parametrize(
    ("resize", "corner", "edge"), [("stretch", 90, 90), ("crop", 200, 200), ("pad", 0, 90)]
)
def test_a_wide_picture_is_stretched_cropped_or_padded(save, resize, corner, edge):
    path = save("a.png", np.tile(np.repeat(np.uint8([90, 200, 200, 90]), 20), (20, 1)))
    (picture,) = feed(path, (16, 16), "uint8", resize=resize)
    assert (picture[0, 0], picture[8, 0], picture[8, 8]) == (corner, edge, 200)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    Image.fromarray(np.uint8([[1, 2], [3, 4]])).save(tmp_path / "a.png", exif=exif)
    assert feed(tmp_path / "a.png", (2, 2), "uint8").ravel().tolist() == [4, 3, 2, 1]


def test_consecutive_frames_feed_consecutive_steps(tmp_path):
    path, samples = tmp_path / "a.wav", np.arange(-5, 5, dtype="<i2") * 4096
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    assert np.array_equal(feed(path, (1, 4), "int16", count=3).ravel(), [*samples[:8], *samples[:4]])
    assert np.array_equal(feed(path, (12, 1)).ravel(), [*samples / 32768, 0, 0])
    assert feed(path, (2,), "int8", (1 / 8, 10)).tolist() == [[5, 6]]
    assert feed(path, (2,), range=(-8, 8)).tolist() == [[-5, -4]]


@pytest.mark.parametrize("subtype", ["PCM_24", "FLOAT"])
def test_channels_are_mixed_unless_the_input_has_an_axis_for_them(tmp_path, subtype):
    path, samples = tmp_path / "a.wav", np.arange(6).reshape(3, 2) / 8
    soundfile.write(path, samples, 8000, subtype)
    assert np.array_equal(feed(path, (3,))[0], samples.mean(axis=1))
    assert np.array_equal(feed(path, (3, 2))[0], samples)
    assert np.array_equal(feed(path, (1, 2, 3))[0, 0], samples.T)
