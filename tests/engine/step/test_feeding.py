"""The path that a card's slices take, through pinned memory, forced on whatever device is here."""

import gc
import os
import time
import weakref

import h5py
import numpy as np
import pyopencl as cl
import pytest

from gradw.engine.dtypes import HOLDERS, widen
from gradw.engine.errors import InputError
from gradw.engine.files import raw
from gradw.engine.files.hdf5.file import File
from gradw.engine.files.tensor import StoredTensor
from gradw.engine.layers.fitting import fit_layer
from gradw.engine.layers.layer import RawBatch
from gradw.engine.layers.settings import Settings
from gradw.engine.layers.slices import layer_slices
from gradw.engine.step import feeding
from gradw.engine.threads import THREADS
from gradw.kernels.runtime import discovery, transfer
from gradw.kernels.runtime.device import Device
from tests.engine.files.hdf5.forms import FORMS, whole_numbers

X, DY = whole_numbers(7, 3, 10), whole_numbers(7, 2, 10, seed=1)


@pytest.fixture(scope="module")
def device():
    return Device(discovery.choose(os.environ.get("GRADW_DEVICE", "auto")).device)


@pytest.fixture
def feeder(device, monkeypatch):
    monkeypatch.setattr(feeding, "BLOCK_BYTES", 48)
    monkeypatch.setattr(feeding, "LEAST_STAGED_REGION", 1)
    monkeypatch.setattr(feeding, "LEAST_THREADED_BYTES", 1)
    monkeypatch.setattr(raw, "LEAST_RUN_BYTES", 8)
    monkeypatch.setattr(feeding, "LEAST_STAGED_BYTES", 1)
    feeder = feeding.Feeder(device)
    feeder.stages = True
    return feeder


def slices_of(file, most_bytes):
    offer = RawBatch("batch", file.tensor("/x"), file.tensor("/dy"), Settings(kernel_size=(1,)))
    return list(layer_slices(fit_layer("layer", "conv", [offer], {"/weights": None}, {}), most_bytes))


def write(path, form, user_block=0):
    with h5py.File(path, "w", userblock_size=user_block) as file:
        FORMS[form](file, "x", X)
        FORMS["clean"](file, "dy", DY)
    return File(path)


def fed(feeder, slices, before_reading=lambda: None):
    """Each slice with what its kernel would have seen."""
    seen = []
    arrivals = feeder.arrivals(slices, 2 * max(part.nbytes for part in slices))
    for part in slices:
        buffers = next(arrivals)
        arrays = [np.empty(region.shape, HOLDERS[region.source.dtype]) for region in (part.x, part.dy)]
        seen.append((part, *arrays))
        before_reading()
        for array, buffer in zip(arrays, buffers, strict=True):
            cl.enqueue_copy(feeder.device.queue, array, buffer)
        del buffers, buffer
    arrivals.close()
    return seen


@pytest.mark.parametrize("most_bytes", [90, 450], ids=["split samples", "whole samples"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_arrives_whole_and_in_order(tmp_path, feeder, form, most_bytes):
    with write(tmp_path / "batch.h5", form, user_block=512) as file:
        slices = slices_of(file, most_bytes)
        seen = fed(feeder, slices)
    assert [part for part, _, _ in seen] == slices and len(slices) > 2
    for part, x, dy in seen:
        np.testing.assert_array_equal(widen(x, part.x.source.dtype), X[part.x.box])
        np.testing.assert_array_equal(dy, DY[part.dy.box])


def test_a_slow_kernel_keeps_its_buffers(tmp_path, feeder):
    with write(tmp_path / "batch.h5", "clean") as file:
        seen = fed(feeder, slices_of(file, 200), before_reading=lambda: time.sleep(0.01))
    np.testing.assert_array_equal(np.concatenate([x for _, x, _ in seen]), X)


def test_pinned_memory_is_used_again(tmp_path, feeder, monkeypatch):
    pinned, pin = [], cl.enqueue_map_buffer
    monkeypatch.setattr(cl, "enqueue_map_buffer", lambda *arguments: pinned.append(1) or pin(*arguments))
    with write(tmp_path / "batch.h5", "clean") as file:
        fed(feeder, slices_of(file, 450))
    assert 0 < len(pinned) <= THREADS + transfer.COPIES_UNDER_WAY


def test_a_file_cut_short_during_the_step_is_refused_and_the_feeder_lives_on(tmp_path, feeder):
    with write(tmp_path / "cut.h5", "clean") as file:
        slices = slices_of(file, 200)
        os.truncate(file.path, file.node("/dy").id.get_offset() + DY.nbytes // 2)
        with pytest.raises(InputError, match=r"cut\.h5:/dy is damaged"):
            fed(feeder, slices)
    with write(tmp_path / "whole.h5", "clean") as file:
        np.testing.assert_array_equal(np.concatenate([x for _, x, _ in fed(feeder, slices_of(file, 200))]), X)


def test_it_holds_two_slices_at_most_without_the_collectors_help(tmp_path, device, monkeypatch, request):
    arrays, held, read = [], [], StoredTensor.read

    def counted(tensor, box):
        arrays.append(weakref.ref(array := read(tensor, box)))
        held.append(sum(each() is not None for each in arrays))
        return array

    monkeypatch.setattr(StoredTensor, "read", counted)
    gc.disable()
    request.addfinalizer(gc.enable)
    with write(tmp_path / "batch.h5", "clean") as file:
        seen = fed(feeding.Feeder(device), slices_of(file, 200))
    np.testing.assert_array_equal(np.concatenate([x for _, x, _ in seen]), X)
    assert len(held) == 2 * len(X) and max(held) <= 4
