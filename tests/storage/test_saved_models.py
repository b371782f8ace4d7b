"""Saving and loading: round trips, atomicity and invalid files."""

import itertools
import os
import pathlib
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lrdgauss as lg
from tests.support.structures import (
    BATCH_LAYOUTS,
    GAUSSIAN_KINDS,
    MIXTURE_KINDS,
    Case,
    except_jax,
    limit_jax_params,
)

MODEL = lg.Mixture([1, 3], lg.LRDMvNormal([[0, 0, 0], [1, 2, 3]], [[1], [2], [1]], [1, 1, 1]))


@pytest.fixture
def path(tmp_path):
    lg.save(MODEL, tmp_path / "model")
    return tmp_path / "model"


def rewrite_fields(path, **changes):
    """Apply `changes` to the archive at `path`. A value of None deletes the field."""
    with np.load(path) as archive:
        fields = {**archive, **changes}
    with path.open("wb") as file:
        np.savez(file, **{name: value for name, value in fields.items() if value is not None})


@pytest.mark.parametrize(
    "kind", limit_jax_params(GAUSSIAN_KINDS + MIXTURE_KINDS, "cov", "low_rank*")
)
@pytest.mark.parametrize(
    "layout", limit_jax_params([BATCH_LAYOUTS[i] for i in (0, 5, 8, 12)], BATCH_LAYOUTS[0])
)
@pytest.mark.parametrize("dtype", limit_jax_params(["float32", "float64"], "float32"))
def test_save_load_round_trip(backend, kind, layout, dtype, path):
    case = Case(backend, layout=layout, dtype=dtype)
    distribution, reference = case.build_distribution(kind)
    lg.save(distribution, path)
    loaded = lg.load(path, backend.xp, device=backend.device)
    assert repr(loaded) == repr(distribution)
    case.assert_same_distribution(loaded, reference)
    assert isinstance(lg.load(str(path)).mean, np.ndarray)


@except_jax
@pytest.mark.parametrize("kind", GAUSSIAN_KINDS + MIXTURE_KINDS)
def test_pickle_round_trip(backend, kind):
    case = Case(backend)
    distribution, reference = case.build_distribution(kind)
    case.assert_same_distribution(pickle.loads(pickle.dumps(distribution)), reference)


@pytest.mark.parametrize(
    "model",
    [
        lg.LRDMvNormal([0, 0, 0], np.ones((3, 0)), [1, 2, 3]),
        lg.Mixture([0, 1], MODEL.components),
        lg.Mixture([1, 1], lg.MvNormal([[0] * 4, [2] * 4], np.eye(4))).condition([0], [1e3]),
    ],
    ids=["rank zero", "zero weight", "underflowing weight"],
)
def test_loaded_logpdf_is_bit_identical(model, path):
    lg.save(model, path)
    x = [[1, 2, 3], [-1e4] * 3]
    np.testing.assert_array_equal(lg.load(path).logpdf(x), model.logpdf(x))


def test_load_converts_dtype(path):
    assert lg.load(path, dtype="float32").mean.dtype == np.float32


@pytest.mark.parametrize("failing_function", ["numpy.savez", "os.fsync", "pathlib.Path.replace"])
@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_failed_save_keeps_old_file_and_removes_temporary_file(
    path, monkeypatch, failing_function, error_type
):
    def raise_error(*_, **__):
        raise error_type

    original_content = path.read_bytes()
    monkeypatch.setattr(failing_function, raise_error)
    with pytest.raises(error_type):
        lg.save(lg.MvNormal([0], [[1]]), path)
    assert path.read_bytes() == original_content
    assert list(path.parent.iterdir()) == [path]


def test_save_preserves_symlinks_and_permissions(path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    lg.save(lg.MvNormal([0], [[1]]), link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, lg.load(path).dim) == (True, 0o600, 1)


def test_errors_name_the_requested_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="requested"):
        lg.save(MODEL, tmp_path / "absent" / "requested")
    with pytest.raises(FileNotFoundError, match="requested"):
        lg.load(tmp_path / "requested")


def test_save_rejects_estimator(path):
    with pytest.raises(TypeError, match="save its mixture_"):
        lg.save(lg.EM(), path)


def test_load_rejects_truncated_file(path):
    content = path.read_bytes()
    for size in range(0, len(content), 37):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated"):
            lg.load(path)


def test_corrupted_byte_raises_or_leaves_logpdf_unchanged(path):
    content = path.read_bytes()
    error_messages = []
    for offset in range(0, len(content), 3):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x41]) + content[offset + 1 :])
        try:
            loaded = lg.load(path)
        except ValueError as error:
            error_messages.append(str(error))
        else:
            np.testing.assert_array_equal(loaded.logpdf([1, 0, 2]), MODEL.logpdf([1, 0, 2]))
    assert all(str(path) in message and "newer" not in message for message in error_messages)


@pytest.mark.parametrize("version", [2, 3])
def test_bit_flips_in_the_zip_directory_and_array_headers_never_change_the_model(path, version):
    original = pathlib.Path(__file__).with_name(f"version{version}") / "low-rank.npz"
    content = original.read_bytes()
    expected = pickle.dumps(lg.load(original))
    directory_start = content.index(b"PK\x01\x02")
    header_start = content.index(b"\x93NUMPY")
    offsets = [*range(header_start, header_start + 80), *range(directory_start, len(content))]
    n_rejected = 0
    for offset, bit in itertools.product(offsets, (0, 6)):
        corrupted = bytearray(content)
        corrupted[offset] ^= 1 << bit
        path.write_bytes(corrupted)
        try:
            assert pickle.dumps(lg.load(path)) == expected
        except ValueError:
            n_rejected += 1
    assert n_rejected > len(offsets)


@pytest.mark.parametrize("write_file", [np.save, np.savez, lambda file, x: pickle.dump(x, file)])
def test_load_rejects_other_file_formats(path, write_file):
    with path.open("wb") as file:
        write_file(file, np.ones(3))
    with pytest.raises(ValueError, match="not an lrdgauss file"):
        lg.load(path)


def test_load_rejects_newer_format_version(path):
    rewrite_fields(path, version=4)
    with pytest.raises(ValueError, match=r"version 4.*upgrade"):
        lg.load(path)


@pytest.mark.parametrize(
    "change",
    [
        {"version": None},
        {"version": 0},
        {"structure": "other"},
        {"family": None},
        {"df": np.ones(1)},
        {"names": np.array(["a", "b"])},
        {"names": np.array(["a", "b", "a"])},
        {"names": np.arange(3)},
        {"names_json": "[1, 2]"},
        {"names_json": "[1, 2, 1.0]"},
        {"names_json": '[1, 2, {"time": "0"}]'},
        {"names_json": "[1, 2, 3"},
        {"names_json": 3},
        {"diag": None},
        {"diag": -np.ones(3)},
        {"diag": np.array([1, 1, 1], object)},
        {"mean": np.full((2, 3), np.nan)},
        {"mean": np.zeros((2, 4))},
        {"mean": np.zeros((2, 3), complex)},
        {"log_weights": np.zeros(3)},
        {"log_weights": np.array([np.nan, 0])},
    ],
    ids=str,
)
def test_load_rejects_invalid_fields(path, change):
    rewrite_fields(path, **change)
    with pytest.raises(ValueError, match="damaged"):
        lg.load(path)


@pytest.mark.parametrize("field", ["family", "support"])
def test_load_suggests_upgrade_for_unknown_family_or_support(path, field):
    rewrite_fields(path, **{field: "other"})
    with pytest.raises(ValueError, match=rf"{field} 'other'.*upgrade"):
        lg.load(path)


def test_arbitrary_string_names_round_trip(path):
    names = ("", " two words ", "Ünï\N{SNOWMAN}", "0", "a\0b")
    lg.save(lg.MvNormal(dict.fromkeys(names, 0), np.eye(5)), path)
    assert lg.load(path).names == names
    with pytest.raises(ValueError, match="null character"):
        lg.save(lg.MvNormal({"a\0": 0}, [[1]]), path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_save_and_load_through_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lg.load, pipe)
        lg.save(MODEL, pipe)
        assert future.result(30).logpdf([1, 0, 2]) == MODEL.logpdf([1, 0, 2])
    assert pipe.is_fifo()


def test_save_rejects_directory_path(tmp_path):
    with pytest.raises((IsADirectoryError, PermissionError)):
        lg.save(MODEL, tmp_path)


def write_headers_only(path, **shapes):
    """Replace the named arrays in `path` by headers that declare `shapes` but have no data."""
    rewrite_fields(path, **dict.fromkeys(shapes))
    with zipfile.ZipFile(path, "a") as archive:
        for name, shape in shapes.items():
            with archive.open(f"{name}.npy", "w") as file:
                header = {"descr": "<f8", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)


@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda path: write_headers_only(path, factor=(10**6, 10**6)),
        lambda path: write_headers_only(
            path, mean=(0, 2, 10**10), factor=(0, 1, 10**10, 1), diag=(0, 1, 10**10)
        ),
        lambda path: rewrite_fields(path, factor=np.ones((3, 40_000))),
        lambda path: rewrite_fields(
            path, factor=np.ones((20_000, 1, 1, 3, 1)), diag=np.ones((20_000, 1, 3))
        ),
        lambda path: rewrite_fields(
            path, mean=np.ones((20_000, 1, 2, 3)), log_weights=np.zeros((20_000, 2))
        ),
    ],
)
def test_load_rejects_small_file_that_exceeds_size_limit(path, corrupt_file):
    corrupt_file(path)
    with pytest.raises(ValueError, match="the limit is"):
        lg.load(path)


def test_size_limit_applies_to_compressed_file(path, monkeypatch):
    lg.save(lg.LRDMvNormal(np.zeros(5000), np.ones((5000, 1)), 1), path)
    monkeypatch.setattr("lrdgauss._covariance.base.MAX_DENSE_SIZE", 1000)
    assert lg.load(path).dim == 5000
    with np.load(path) as archive:
        np.savez_compressed(path.with_suffix(".npz"), **archive)
    with pytest.raises(ValueError, match="the limit is"):
        lg.load(path.with_suffix(".npz"))
