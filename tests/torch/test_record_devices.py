"""`record` on a model that lies on a GPU, or is wrapped for several processes."""

import pytest
import torch
from torch import distributed, nn

from gradw.engine.pytorch import record
from tests.torch.models import backward, gradients_of
from tests.torch.support import assert_close, given_names, gradients_by_gradw


def network():
    front = [nn.Conv2d(16, 32, 3), nn.GroupNorm(2, 32), nn.Tanh(), nn.Flatten(2)]
    return nn.Sequential(*front, nn.Linear(64, 32), nn.LayerNorm(32), nn.PReLU())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with CUDA")
@pytest.mark.parametrize(
    ("tf32", "dtype", "tolerance"),
    [(False, None, 3e-5), (True, None, 2e-3), (False, torch.float16, 2e-3), (False, torch.bfloat16, 2e-2)],
)
def test_a_model_on_a_gpu_is_recorded(tf32, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    model = network().cuda()
    with record(model, "batch.h5"), torch.autocast("cuda", dtype, enabled=dtype is not None):
        output = model(torch.randn(8, 16, 10, 10, device="cuda"))
        (output * torch.randn_like(output)).sum().backward()
    assert tf32 or given_names() == ["6.weight"]
    expected = {name: gradient.cpu() for name, gradient in gradients_of(model).items()}
    assert_close(gradients_by_gradw(model), expected, tolerance)


@pytest.fixture
def process_group(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("as_views", [False, True])
def test_a_data_parallel_model_is_recorded_as_its_gradients_end_up(as_views):
    def halved(_, bucket):
        """As the mean with a second rank whose gradients are zero."""
        future = torch.futures.Future()
        future.set_result(bucket.buffer().div_(2))
        return future

    model = network()
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_views)
    wrapped.register_comm_hook(None, halved)
    with record(model, "batch.h5"):
        backward(wrapped, torch.randn(8, 16, 10, 10))
    assert_close(gradients_by_gradw(model), gradients_of(model))

    model.zero_grad()
    with record(model, "batch.h5"), wrapped.no_sync():
        backward(wrapped, torch.randn(8, 16, 10, 10))
    assert given_names() == ["6.weight"]
    assert_close(gradients_by_gradw(model), gradients_of(model))
