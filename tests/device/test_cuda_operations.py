"""Operations on which CUDA and the CPU differ, by torch's source, its dispatcher's registrations and its OpInfo tables.

Each is given `x`, a float32[16, 3] on the GPU, and `gram`, a [3, 3] in the type that autocast gives it.
"""

import pytest
import torch
from support import Samples, assert_clean, check_model
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from preflight._device.simulated import SimulatedGpu

FP32, BF16, FP16 = "fp32", "bf16-mixed", "fp16-mixed"


def first_row(like):
    return torch.zeros(1, dtype=torch.long, device=like.device)


def assign_to_a_cpu_tensor_by_gpu_indices(x, gram):
    seen = torch.zeros(3, dtype=torch.bool)
    seen[x.argmax(1)] = True


def assign_to_a_cpu_tensor_by_a_gpu_mask(x, gram):
    weights = torch.zeros(len(x))
    weights[x[:, 0] > 0] = 1


@torch.library.custom_op("preflight_tests::cuda_only", mutates_args=(), device_types="cuda")
def cuda_only_kernel(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


class ProductInFloat32(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(context, left, right):
        return left @ right


def efficient_attention(x, gram):
    tokens = x.repeat(1, 8)[None, None]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        F.scaled_dot_product_attention(tokens, tokens, tokens)


def assert_cuda_in_torchscript(x, gram):
    torch.jit.CompilationUnit("def on_gpu(x):\n    assert x.is_cuda\n    return x\n").on_gpu(x)


def ctc_loss(x, gram):
    """Its log-probabilities have been through a layer since their softmax."""
    targets = torch.ones(1, 1, dtype=torch.long, device=x.device)
    F.ctc_loss(-gram.abs()[:, None], targets, input_lengths=[3], target_lengths=[1])


def stft_of_six_points(x, gram):
    window = torch.ones(6, dtype=gram.dtype, device=gram.device)
    torch.stft(gram.flatten(), n_fft=6, window=window, center=False, return_complex=True)


ALLOWED = {
    "cpu[gpu_indices]=value": (FP32, assign_to_a_cpu_tensor_by_gpu_indices),
    "cpu[gpu_mask]=value": (FP32, assign_to_a_cpu_tensor_by_a_gpu_mask),
    "histc-of-integers": (FP32, lambda x, gram: torch.histc(x.argmax(1), bins=3, min=0, max=2)),
    "efficient-attention": (FP32, efficient_attention),
    "mm-with-out_dtype": (FP32, lambda x, gram: torch.mm(x.half(), x.half().T, out_dtype=torch.float32)),
    "addmm-in-place-with-out_dtype": (
        FP32,
        lambda x, gram: torch.addmm(
            total := gram.detach().clone(), *[gram.detach().half()] * 2, out_dtype=torch.float32, out=total
        ),
    ),
    "custom_fwd-with-cast_inputs": (BF16, lambda x, gram: ProductInFloat32.apply(gram, x.T)),
    "mv-of-two-types": (BF16, lambda x, gram: torch.mv(gram, x[0])),
    "addmv-of-two-types": (BF16, lambda x, gram: torch.addmv(x[0], gram, x[0])),
    "multi_dot-of-two-types": (BF16, lambda x, gram: torch.linalg.multi_dot([x, gram, gram])),
    "index_put-of-two-types": (BF16, lambda x, gram: gram.index_put((first_row(x),), x[:1])),
}

# The CPU's autocast widens these to float32. CUDA's does not, and has no kernel for what they then get.
REFUSED_UNDER_AUTOCAST = {
    "inv": (BF16, lambda x, gram: torch.linalg.inv(gram)),
    "svd": (BF16, lambda x, gram: torch.linalg.svd(gram)),
    "eigh": (BF16, lambda x, gram: torch.linalg.eigh(gram)),
    "solve": (BF16, lambda x, gram: torch.linalg.solve(gram, gram)),
    "qr": (BF16, lambda x, gram: torch.linalg.qr(gram)),
    "cholesky": (BF16, lambda x, gram: torch.linalg.cholesky(gram)),
    "quantile": (BF16, lambda x, gram: gram.quantile(0.5)),
    "ctc_loss": (BF16, ctc_loss),
    "polar": (BF16, lambda x, gram: torch.polar(gram, gram)),
    "view_as_complex": (BF16, lambda x, gram: torch.view_as_complex(gram[:, :2].contiguous())),
    "index_copy-of-two-types": (BF16, lambda x, gram: gram.index_copy(0, first_row(x), x[:1])),
    "bf16-fft-of-three-points": (BF16, lambda x, gram: torch.fft.rfft(gram)),
    "fp16-fft-of-three-points": (FP16, lambda x, gram: torch.fft.rfft(gram)),
    "fp16-stft-of-six-points": (FP16, stft_of_six_points),
}


def run(operation, precision):
    gpu = SimulatedGpu("cuda")
    with gpu.active(), gpu.autocast(precision):
        x = torch.randn(16, 3, generator=torch.Generator().manual_seed(0)).cuda()
        operation(x, x.T @ x)
        return x.is_cuda


@pytest.mark.parametrize("name", ALLOWED)
def test_what_cuda_allows_runs(name):
    if name.endswith("out_dtype") and "dtype" not in torch.ops.aten.mm.overloads():
        pytest.skip("this torch's mm has no out_dtype")
    precision, operation = ALLOWED[name]
    assert run(operation, precision)


@pytest.mark.parametrize("name", REFUSED_UNDER_AUTOCAST)
def test_what_cuda_refuses_under_autocast(name):
    precision, operation = REFUSED_UNDER_AUTOCAST[name]
    run(operation, FP32)
    with pytest.raises(RuntimeError):
        run(operation, precision)


@pytest.mark.parametrize("operation", [lambda x, gram: cuda_only_kernel(x), assert_cuda_in_torchscript])
def test_what_only_a_real_gpu_can_run_is_skipped(operation):
    def step(model, batch):
        operation(batch[0], None)
        return F.cross_entropy(model(batch[0]), batch[1])

    report = check_model(data=Samples(count=32), step=step, device="cuda", simulate="always")
    assert_clean(report)
    assert "the simulated GPU cannot run" in str(report)
