"""`Guard` on CUDA."""

import pytest
import torch
from guard_harness import Language, error_of, gradients, language_batch, plain_gradients, tokens_in

import oomwise


@pytest.mark.gpu(values=True)
@pytest.mark.parametrize("options", [{}, {"repeatable": True}, {"separable": True}])
def test_a_real_cuda_oom(options):
    model = Language(depth=8).cuda()
    batch = {name: tensor.cuda() for name, tensor in language_batch(64, 8192).items()}
    torch.cuda.reset_peak_memory_stats()
    expected, _ = plain_gradients(model, Language.loss, batch)
    share = 0.7 * torch.cuda.max_memory_allocated() / torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(share)
    try:
        oomwise.Guard(model, weight=tokens_in, **options).backward(model.loss, batch)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert error_of(gradients(model), expected) < 1e-4
