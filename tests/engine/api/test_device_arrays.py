"""`gradw.engine` on arrays that stay on the device."""

import numpy as np
import pyopencl as cl
import pytest
from pyopencl import array as cl_array

from gradw.engine import DeviceError, Engine, InputError, Layer, NotFiniteError, Optimizer
from gradw.kernels.runtime import driver
from tests.cli.support import DEVICE, dense, dense_gradients, normal

BATCHES = [{name: each.astype("f4") for name, each in dense(seed, fill=normal).items()} for seed in range(3)]
START = {name: BATCHES[0][name] for name in ("weights", "bias")}
OPTIMIZERS = [
    Optimizer("sgd", 0.1, momentum=0.9, dampening=0.1, lr_scale={"bias": 2}),
    Optimizer("adamw", 0.1, amsgrad=True, no_decay_vectors=True),
    Optimizer("adam", 0.1, clip_norm=0.5),
]


@pytest.fixture(scope="module")
def engine():
    return Engine(DEVICE)


def layer(batch, put=np.asarray):
    return Layer("fc", put(batch["activations"]), put(batch["gradients"]), bias="bias")


def train(engine, optimizer, dtype, put, in_place=False):
    parameters, state, reports = {name: put(each.astype(dtype)) for name, each in START.items()}, None, []
    for batch in BATCHES:
        result = engine.step(
            [layer(batch, put)], parameters, optimizer, state, grad_scale=0.3, in_place=in_place
        )
        assert (result.parameters["weights"] is parameters["weights"]) == in_place
        parameters, state = result.parameters, result.state
        reports.append(result.layers)
    slots = {(name, slot): each for name in START for slot, each in state[name].slots.items()}
    return parameters | slots, [(report.step, report.grad_norm, report.delta_norm) for (report,) in reports]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: optimizer.name)
def test_steps_have_the_bits_of_those_on_host_arrays(engine, optimizer, dtype, in_place):
    expected, expected_reports = train(engine, optimizer, dtype, np.asarray, in_place)
    found, reports = train(engine, optimizer, dtype, engine.to_device, in_place)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert np.isfinite(values).all()
        np.testing.assert_array_equal(found[name].get(), values, strict=True)
    np.testing.assert_allclose(reports, expected_reports, rtol=1e-5, equal_nan=False)


def test_a_step_changes_nothing_that_it_is_given(engine):
    parameters = {name: engine.to_device(each) for name, each in START.items()}
    first = engine.step([layer(BATCHES[0])], parameters, OPTIMIZERS[0])
    kept = first.parameters["weights"].get(), first.state["weights"].slots["momentum_buffer"].get()
    assert engine.step([layer(BATCHES[1])], first.parameters, OPTIMIZERS[0], first.state).layers[0].step == 2
    np.testing.assert_array_equal(parameters["weights"].get(), START["weights"])
    np.testing.assert_array_equal(first.parameters["weights"].get(), kept[0])
    np.testing.assert_array_equal(first.state["weights"].slots["momentum_buffer"].get(), kept[1])


def test_gradients_stay_on_the_device_and_views_are_read_from_their_start(engine):
    exact = dense(0)
    x, dy = (
        engine.to_device(np.tile(exact[name], (2, 1)).astype("f4")) for name in ("activations", "gradients")
    )
    found = engine.gradients([Layer("fc", x[6:], dy[6:], bias="bias")], grad_scale=2)
    for name, gradient in dense_gradients(exact).items():
        np.testing.assert_array_equal(found[name].get(), 2 * gradient)


def test_every_kind_of_layer_adds_to_one_parameter(engine):
    exact, put = dense(0), engine.to_device
    rows = exact["activations"].astype("f4")
    layers = [
        Layer("fc", put(rows), put(exact["gradients"])),
        Layer("given", None, put(exact["weights"].astype("f2")), name="given"),
        Layer("embedding", np.int16([0, 2, 2, 0, 1, 2]), put(rows), name="table", padding_index=1),
    ]
    expected = dense_gradients(exact)["weights"] + exact["weights"]
    expected[0] += rows[0] + rows[3]
    expected[2] += rows[1] + rows[2] + rows[5]
    result = engine.step(layers, {"weights": put(np.zeros((3, 5), "f4"))}, Optimizer(lr=1))
    np.testing.assert_array_equal(result.parameters["weights"].get(), -expected)


def test_an_engine_can_work_through_the_callers_queue(engine):
    queue = cl.CommandQueue(engine.queue.context)
    exact = dense(0)
    found = Engine(queue).gradients(
        [layer(exact, lambda array: cl_array.to_device(queue, array.astype("f4")))]
    )
    assert found["weights"].queue == queue
    np.testing.assert_array_equal(found["weights"].get(), dense_gradients(exact)["weights"])


@pytest.mark.parametrize("in_place", [False, True])
def test_reading_the_reports_raises_what_was_not_finite(engine, in_place):
    parameters = {name: engine.to_device(each) for name, each in START.items()}
    spoilt = BATCHES[0] | {"activations": np.full((6, 5), np.nan, "f4")}
    result = engine.step([layer(spoilt)], parameters, OPTIMIZERS[0], in_place=in_place)
    with pytest.raises(NotFiniteError, match="gradient of weights"):
        result.layers[0]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("name", "slot"), [("adam", "exp_avg_sq"), ("rmsprop", "square_avg")])
def test_an_infinite_state_is_reported_though_the_change_is_finite(engine, name, slot, in_place):
    parameters = {key: engine.to_device(each) for key, each in START.items()}
    batch, optimizer = [layer(BATCHES[0])], Optimizer(name, 0.1)
    first = engine.step(batch, parameters, optimizer)
    first.state["bias"].slots[slot].set(np.full_like(START["bias"], np.inf))
    result = engine.step(batch, first.parameters, optimizer, first.state, in_place=in_place)
    with pytest.raises(NotFiniteError, match="bias is not finite"):
        result.layers[0]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_state_on_the_host_is_resumed_on_the_device(engine, in_place):
    first = engine.step([layer(BATCHES[0])], START, OPTIMIZERS[1])
    expected = engine.step([layer(BATCHES[1])], first.parameters, OPTIMIZERS[1], first.state)
    parameters = {name: engine.to_device(each) for name, each in first.parameters.items()}
    found = engine.step([layer(BATCHES[1])], parameters, OPTIMIZERS[1], first.state, in_place=in_place)
    np.testing.assert_array_equal(found.parameters["weights"].get(), expected.parameters["weights"])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("size", [1e-25, 1e22, 5e37])
def test_norms_whose_squares_leave_float32_are_right(engine, size, in_place):
    x, dy = np.ones((4, 3), np.float32), np.full((4, 2), size, np.float32)
    batch = [Layer("fc", engine.to_device(x), engine.to_device(dy))]
    parameters = {"weights": engine.to_device(np.ones((2, 3), np.float32))}
    (report,) = engine.step(batch, parameters, Optimizer("sgd", 1), in_place=in_place).layers
    assert [report.grad_norm, report.delta_norm] == pytest.approx([4 * size * 6**0.5] * 2, rel=1e-6, abs=0)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_finite_change_that_overflows_the_weights_is_reported(engine, in_place):
    x, dy = np.ones((1, 3), np.float32), np.full((1, 2), -3e38, np.float32)
    batch = [Layer("fc", engine.to_device(x), engine.to_device(dy))]
    parameters = {"weights": engine.to_device(np.full((2, 3), 3e38, np.float32))}
    with pytest.raises(NotFiniteError, match="weights is not finite"):
        _ = engine.step(batch, parameters, Optimizer("sgd", 1), in_place=in_place).layers


@pytest.mark.parametrize("in_place", [False, True])
def test_a_small_step_is_one_launch(engine, monkeypatch, in_place):
    parameters = {name: engine.to_device(each) for name, each in START.items()}
    batch, launches = [layer(BATCHES[0], engine.to_device)], []
    first = engine.step(batch, parameters, OPTIMIZERS[0])
    monkeypatch.setattr(driver, "launch", lambda *arguments: launches.append(arguments))
    engine.step(batch, first.parameters, OPTIMIZERS[0], first.state, in_place=in_place)
    assert len(launches) == 1


def test_refusals(engine):
    on_device = {name: engine.to_device(each) for name, each in START.items()}
    batch = [layer(BATCHES[0])]
    with pytest.raises(InputError, match="'bias' must be a device array"):
        engine.step(batch, on_device | {"bias": START["bias"]}, Optimizer(lr=1))
    with pytest.raises(InputError, match="not C-contiguous"):
        engine.step(
            batch, on_device | {"weights": engine.to_device(START["weights"].T.copy()).T}, Optimizer(lr=1)
        )
    with pytest.raises(DeviceError, match="no device arrays"):
        Engine("numpy").to_device(START["bias"])


def test_in_place_a_layer_without_samples_still_decays_beside_one_that_shares_its_bias(engine):
    batch = {name: engine.to_device(each) for name, each in BATCHES[0].items()}
    x, dy = BATCHES[0]["activations"], BATCHES[0]["gradients"]
    layers = [layer(BATCHES[0], engine.to_device), Layer("fc", x[:0], dy[:0], weights="idle", bias="bias")]
    parameters = {name: batch[name] for name in START} | {"idle": engine.to_device(START["weights"])}
    engine.step(layers, parameters, Optimizer("sgd", 1, weight_decay=0.5), in_place=True)
    np.testing.assert_array_equal(parameters["idle"].get(), START["weights"] / 2)


def test_in_place_reports_do_not_depend_on_what_the_memory_held(engine):
    """One parameter is updated by its gradient's kernel, and the other by a pass of its own."""
    parameters = {name: engine.to_device(each) for name, each in (START | {"gain": np.float32([1])}).items()}
    layers = [layer(BATCHES[0]), Layer("given", None, np.float32([3]), weights="gain")]
    used = [cl_array.empty_like(engine.to_device(np.zeros(24, "f4"))) for _ in range(8)]
    for array in used:
        array.set(np.full(24, -1, "f4"))
    del used, array
    reports = engine.step(layers, parameters, Optimizer("sgd", 1), in_place=True).layers
    expected = engine.step(layers, START | {"gain": np.float32([1])}, Optimizer("sgd", 1)).layers
    assert [each.grad_norm for each in reports] == pytest.approx([each.grad_norm for each in expected])
