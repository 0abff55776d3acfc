"""A file as it comes gives the result of a clean one, or a refusal that names the cause."""

import re
import resource
from functools import partial
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
import pytest

from gradw.engine.step import options
from gradw.kernels.runtime import programs
from gradw.kernels.runtime.device import Device
from tests.cli import support
from tests.cli.files.processes import gradw, hide_module, limit, obey_permissions, started_afresh
from tests.cli.support import assert_same, read, refused
from tests.engine.files.hdf5.forms import FORMS, PARAMETER_FORMS, SHARED, needs_shared, whole_numbers
from tests.engine.files.hdf5.unreadable import UNREADABLE

# Small numbers keep every result within the 8 bits of bfloat16.
X, DY, WEIGHTS, BIAS = (
    whole_numbers(*shape, seed=seed) % 4 for seed, shape in enumerate([(6, 5), (6, 3), (3, 5), (3,)])
)
LAYER = {"activations": X, "gradients": DY, "weights": WEIGHTS, "bias": BIAS}
STEPPED = {"weights": WEIGHTS - 0.5 * DY.T @ X, "bias": BIAS - 0.5 * DY.sum(0)}
STEP = ("--lr", "0.5", "-o", "out.h5", "--quiet")


def write_layer(path="layer.h5", user_block=0, **forms):
    with h5py.File(path, "w", userblock_size=user_block) as file:
        for name, values in LAYER.items():
            FORMS[forms.get(name, "clean")](file, name, values)


def check_stepped(group="/"):
    with h5py.File("out.h5") as file:
        for name, expected in STEPPED.items():
            dataset = file[group][name]
            values = dataset[()]
            if dataset.attrs.get("dtype") == "bfloat16":
                values = (values.view("u2").astype("u4") << 16).view("f4")
            np.testing.assert_array_equal(values.reshape(expected.shape), expected)


@pytest.mark.parametrize("form", FORMS)
def test_every_stored_form(form):
    parameters = form if form in PARAMETER_FORMS else "clean"
    write_layer(user_block=512, activations=form, gradients=form, weights=parameters, bias=parameters)
    before = support.folder_bytes()
    gradw("fc", "layer.h5", *STEP)
    check_stepped()
    assert {path: path.read_bytes() for path in before} == before


def test_a_plugin_filter_is_named_when_its_package_is_missing():
    write_layer(activations="zstd")
    message = gradw("fc", "layer.h5", *STEP, code=2, prepare=partial(hide_module, "hdf5plugin")).err
    assert "layer.h5:/activations needs the filter 32015" in message and "gradw[hdf5plugin]" in message


def test_odd_names_in_a_read_only_folder_with_an_empty_batch():
    folder, group = Path("12:30 données"), "/模型/слой 1:0"
    folder.mkdir()
    batch = {"activations": X, "gradients": DY}
    support.write(folder / "a b:c.h5", group, **batch, weights=WEIGHTS, bias=BIAS.reshape(1, 1, 1, 3))
    support.write(folder / "empty.h5", **{name: values[:0] for name, values in batch.items()})
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    gradw("fc", f"{folder}/a b:c.h5:{group}", folder / "empty.h5", *STEP, prepare=obey_permissions)
    check_stepped(group)
    assert read("out.h5")[f"{group[1:]}/bias"].shape == (1, 1, 1, 3)
    refused(["fc", f"{folder}/empty.h5", "--grad-only", "-o", "none.h5"], "no samples")


@pytest.mark.parametrize(
    "stride",
    [2.0, np.uint8([2]), np.array([2.0], ">f8"), "2", np.bytes_("2"), [b"2"], np.array([b"2"])],
    ids=repr,
)
def test_an_attribute_in_any_form_acts_as_its_flag(stride):
    tensors = {"activations": whole_numbers(2, 3, 9), "gradients": whole_numbers(2, 4, 4)}
    support.write("flag.h5", **tensors)
    support.write("attribute.h5", attributes={"stride": stride}, **tensors)
    common = "--kernel-size 3 --grad-only --device numpy"
    support.gradw(f"conv flag.h5 --stride 2 {common} -o expected.h5")
    support.gradw(f"conv attribute.h5 {common} -o out.h5")
    assert_same(read("out.h5"), read("expected.h5"))


@pytest.mark.parametrize("role", ["--activations", "--weights"])
@pytest.mark.parametrize("case", [case for case in UNREADABLE if case != "a group"])
def test_an_unreadable_dataset_is_refused_by_name(case, role):
    make, cause = UNREADABLE[case]
    write_layer()
    with h5py.File("f.h5", "w", userblock_size=512) as file:
        make(file)
    message = refused(["fc", "layer.h5", role, "f.h5:/x", *STEP])
    assert re.search(rf"f\.h5:/x .*{cause}", message) and message.removesuffix("\n").isprintable()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: whole[:-1], "layer.h5 is truncated"),
        (lambda whole: whole[:100], "layer.h5 is truncated"),
        (lambda whole: b"", "layer.h5 is not an HDF5 file"),
        (lambda whole: b"version https://git-lfs\n", "layer.h5 is not an HDF5 file"),
        (lambda whole: whole.replace(b"SNOD", b"snod"), "is damaged"),
        (lambda whole: whole.replace(b"HEAP", b"heap"), "is damaged"),
    ],
)
def test_a_broken_file_is_refused(damage, cause):
    write_layer()
    Path("layer.h5").write_bytes(damage(Path("layer.h5").read_bytes()))
    for command in ("fc layer.h5 --lr 1 --in-place", "step layer.h5 --lr 1 -o out.h5", "inspect layer.h5"):
        refused(command, cause)


def test_damage_that_only_the_commit_meets_is_refused():
    write_layer()
    support.write("layer.h5", "batch", activations=X, gradients=DY)
    with h5py.File("layer.h5", "r+") as file:
        file["reference"] = file["bias"].ref  # So that the batch is unlinked, not left out of a copy.
    node = b"TREE\0\0\1\0" + b"\xff" * 8  # Of a group's index. The next node's address follows.
    whole = Path("layer.h5").read_bytes()
    Path("layer.h5").write_bytes(whole.replace(node + b"\xff", node + b"\x01"))
    refused("fc layer.h5:/batch --weights :/ --lr 1 --device numpy -o out.h5", "layer.h5:/ is damaged")


def test_a_checkpoint_in_a_missing_folder_is_bad_input():
    refused("fc missing/layer.h5 --lr 1 --in-place", "missing/layer.h5 does not exist")


def test_a_newer_format_is_refused():
    write_layer()
    support.write("layer.h5", "gradw", {"format_version": 2})
    refused("fc layer.h5 --lr 1 --in-place", "layer.h5:/gradw has format_version 2", "upgrade")


@pytest.mark.parametrize("form", ["clean", "external link", "virtual", "raw file"])
def test_the_output_cannot_replace_a_file_that_holds_the_batch(form):
    write_layer("model.h5")
    write_layer(activations=form)
    Path("alias.h5").symlink_to("layer.h5" if form == "clean" else "layer activations.part")
    refused("fc layer.h5 --weights model.h5 --lr 1 -o alias.h5 --force", "would replace the input")


@pytest.mark.parametrize(
    ("shape", "storage", "cause"),
    [
        ((2**46, 5), {}, "the limits are"),
        ((2**46, 5), {"chunks": (4, 5), "compression": "gzip"}, "the limits are"),
        ((2**38, 5), {"chunks": (4, 5), "compression": "gzip"}, "written only in part"),
    ],
    ids=["a petabyte", "a petabyte in chunks", "terabytes in chunks"],
)
def test_a_tiny_file_that_declares_a_huge_tensor_is_refused_within_a_gigabyte(shape, storage, cause):
    with h5py.File("huge.h5", "w") as file:
        file["weights"] = WEIGHTS
        for name in ("activations", "gradients"):
            dataset = file.create_dataset(name, shape, "f4", **storage)
            if storage:
                dataset[0] = 1
    assert Path("huge.h5").stat().st_size < 50_000
    capped = partial(limit, resource.RLIMIT_AS, 10**9)
    ended = started_afresh("fc", "huge.h5", *STEP, code=2, prepare=capped)
    assert "huge.h5:/activations" in ended.err and cause in ended.err


@pytest.mark.parametrize("kernel", [[], ["--kernel", "tiled"]], ids=["chosen", "portable"])
def test_text_from_a_file_never_reaches_kernel_source(kernel, monkeypatch):
    def sources_for(name):
        layer = {"activations": X, "gradients": DY, "weights": WEIGHTS, "bias": BIAS}
        support.write(f"{name}.h5", name, {"kind": "fc", "layout": "nc", name: name}, **layer)
        with patch.object(programs, "build", wraps=programs.build) as asked:
            flags = ["--lr=1", "--input-grad=dx.h5", "--step-id", name, "-o", "out.h5", "--force"]
            support.gradw(["step", f"{name}.h5", *flags, *kernel])
        return [call.args[1] for call in asked.call_args_list]

    monkeypatch.delenv("GRADW_DEVICE", raising=False)
    monkeypatch.setattr(options, "Device", Device)  # The shared one has built its programs already.
    assert sources_for('"\n#error from a file\n') == sources_for("plain") != []


def test_text_from_a_file_cannot_drive_the_terminal():
    name = 'a\x1b[2J\x07\r\n*/ "b'
    support.write("layer.h5", name, {"kind": "fc"}, **LAYER)
    support.write("odd.h5", name, {"kind": name}, **LAYER)
    printed = [
        gradw("step", "layer.h5", "--lr", "0.5", "-o", "out.h5", "--explain", "--step-id", name),
        gradw("step", "odd.h5", *STEP[:2], "--in-place", code=2),
        *(gradw("inspect", file) for file in ("layer.h5", "odd.h5", "out.h5")),
    ]
    check_stepped(name)
    for ended in printed:
        assert r"a\x1b[2J\x07\r\n*/" in ended.out + ended.err
        assert (ended.out + ended.err).replace("\n", "").isprintable()


@needs_shared
def test_the_hdf_groups_virtual_dataset_with_and_without_a_source():
    for path in SHARED.glob("5_*.h5"):
        Path(path.name).write_bytes(path.read_bytes())
    both = "--activations 5_vds.h5:/vds_dset --gradients 5_vds.h5:/vds_dset"
    support.gradw(f"scale {both} --layout ncw --grad-only --device numpy -o out.h5")
    values = read("5_vds.h5")["vds_dset"]
    np.testing.assert_array_equal(read("out.h5")["gradw/grad/weights"], (values**2).sum((0, 2)))
    Path("5_b.h5").unlink()
    refused(f"scale {both} --layout ncw --grad-only -o again.h5", "5_b.h5", "is missing")
