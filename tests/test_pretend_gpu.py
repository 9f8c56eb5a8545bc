"""The CUDA branches with no GPU: what they compute, and how many launches and bytes they take."""

import multiprocessing
import shutil
import types
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from timm.models.vision_transformer import Block

from apmg_fast import create_model, nn, ops
from apmg_fast.models.checkpoint import Checkpoint
from apmg_fast.ops import backends, constants, registration
from apmg_fast.retrieval.embedder import Embedder
from apmg_fast.retrieval.settings import Machine
from apmg_fast.training.learner import Learner
from tests.harness import pretend_cuda
from tests.harness.alterations import perturbed, results
from tests.harness.jobs import SMALL_MODELS, small_job
from tests.harness.oracle import DEVICE
from tests.harness.pretend_cuda import GPU, Pretending

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" or not shutil.which("g++"), reason="these stand in for a GPU, with g++"
)


def _pretend(function, arguments):
    torch.manual_seed(0)
    pretend_cuda.launches.clear()
    pretend_cuda.waits.clear()
    constants.kept.clear()
    with Pretending():
        return function(*arguments)


@pytest.fixture(scope="module")
def pretending():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), pretend_cuda.install) as process:
        yield lambda function, *arguments: process.submit(_pretend, function, arguments).result()


def counted(build):
    """Launches, and the bytes of every tensor that a kernel of ours is given, at full size."""
    moved = []

    class Kernels:
        def __getattr__(self, name):
            def launch(*arguments):
                pretend_cuda.launches.append(name)
                moved.append(sum(a.numel() * a.element_size() for a in arguments if isinstance(a, torch.Tensor)))

            return launch

    with (
        mock.patch.dict(pretend_cuda.storage, device="meta"),
        mock.patch.object(backends, "refusal", lambda *arguments: None),
        mock.patch.object(backends, "module_of", lambda backend: Kernels()),
        mock.patch.object(registration, "_is_traced", lambda tensor: False),
    ):
        call, leaves = build()
        for _ in range(2):  # the first call also builds constants
            pretend_cuda.launches.clear()
            moved.clear()
            with torch.autocast("cuda", torch.bfloat16):
                out = call()
            torch.autograd.grad(out, leaves, torch.empty_like(out))
    return types.SimpleNamespace(launches=list(pretend_cuda.launches), moved=sum(moved))


def head_launches(backend):
    def build():
        with torch.device("meta"):
            head = nn.MultiGranularityHead([Block(768, 12, qkv_bias=True) for _ in range(3)], 16, backend=backend)
        head, tokens = head.to_empty(device=GPU), torch.empty(64, 257, 768, device=GPU, requires_grad=True)
        return lambda: head(tokens), [tokens, *head.parameters()]

    return counted(build).launches


def cap_launches(backend):
    def build():
        with torch.device("meta"):
            cap = nn.CAPEmbed(768, backend=backend)
        cap, frames = cap.to_empty(device=GPU), torch.empty(8, 8, 256, 128, 3, dtype=torch.uint8, device=GPU)
        video = torch.empty(8, 8, 3, 256, 128, device=GPU) if backend == "reference" else frames.movedim(-1, 2)
        return lambda: cap(video, ((0.5,) * 3, (0.25,) * 3)), list(cap.parameters())

    return counted(build).launches


@pytest.mark.parametrize("launches", [head_launches, cap_launches])
def test_at_most_half_the_references_launches(pretending, launches):
    ours, theirs = pretending(launches, "triton"), pretending(launches, "reference")
    assert 2 * len(ours) <= len(theirs), f"{len(ours)} against {len(theirs)}: {' '.join(ours)}"


def attention_bytes():
    def build():
        tokens = torch.empty(64, 257, 768, device=GPU, requires_grad=True)
        queries = torch.empty(64, 3, 12, 768, dtype=torch.bfloat16, device=GPU, requires_grad=True)
        options = {"stripes": (1, 2, 4), "eps": 1e-6, "backend": "triton"}
        return lambda: ops.grouped_attention(tokens, queries, **options), [tokens, queries]

    return counted(build)


def test_grouped_attention_moves_at_most_half_as_much_again_as_it_must(pretending):
    """Both backends' launchers get the same tensors. It must read tokens and queries in each pass and write their
    gradients, and write the output and read its gradient."""
    least = 64 * 768 * (3 * 257 * 4 + 3 * 36 * 2 + 2 * 84 * 2)
    count = pretending(attention_bytes)
    assert len(count.launches) == 6 and least < count.moved <= 1.5 * least


def compare_stacked_head(stripes, options):
    blocks = [perturbed(Block(64, 4, qkv_bias=True, **options)).double().to(GPU) for _ in stripes]
    fast, literal = (nn.MultiGranularityHead(blocks, 4, stripes, name) for name in ("torch", "reference"))
    tokens = torch.randn(3, 17, 64, dtype=torch.float64).to(GPU)
    got, wanted = ([tensor.detach().cpu() for tensor in results(head, tokens)] for head in (fast, literal))
    torch.testing.assert_close(got, wanted, rtol=1e-9, atol=1e-10)
    return "aten.native_group_norm.default" in pretend_cuda.launches


@pytest.mark.parametrize(("stripes", "options"), [((1, 2, 4), {}), ((4, 1), {"drop_path": 0.4}), ((2,), {})], ids=str)
def test_the_stacked_head_is_exact(pretending, stripes, options):
    assert pretending(compare_stacked_head, stripes, options), "the branches were not stacked"


def losses(name, device, precision):
    job = small_job("unused", name, precision=precision, averaging=0.5, **({"drop_path": 0} if "apmg" in name else {}))
    torch.manual_seed(0)
    model = create_model(name, False, **job.config.values() | ({"cameras": 2} if "apmg" in name else {}))
    learner = Learner(model, model.criterion(2), job.training, job.execution, torch.device(device))
    learner.update.may_capture = False
    frames = torch.randint(256, (4, 3, 64, 32, 3), dtype=torch.uint8).to(device)
    readings = [learner.step(frames, [0, 1, 0, 1], [0, 0, 1, 1], 0.1) for _ in range(2)]
    waits = list(pretend_cuda.waits)
    return torch.stack(readings)[:, 0].tolist(), waits


@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_training_step_never_waits_and_matches_the_cpus(pretending, name, precision):
    got, waits = pretending(losses, name, "cuda:0", precision)
    assert not waits and np.isfinite(got).all()
    assert got[0] == pytest.approx(losses(name, "cpu", "fp32")[0][0], rel=0.05)


def embeddings(name, device, precision="fp32"):
    job = small_job("unused", name, test_flip=True)
    machine = Machine(device, precision=precision, workers=0, batch_frames=6)
    torch.manual_seed(0)
    embedder = Embedder(Checkpoint(create_model(name, False, **job.config.values())), job.sampling, machine)
    tracklets = np.random.default_rng(0).integers(256, size=(5, 3, 64, 32, 3), dtype=np.uint8)
    vectors, waits = embedder.embed([*tracklets, tracklets[0, :2]]), list(pretend_cuda.waits)
    boxes = embedder.embed_boxes(tracklets[0, 0], [[0, 0, 20, 50], [9, 9, 32, 30]], channels="bgr")
    assert embedder.model(torch.randn(1, 3, 3, 64, 32).to(device)).isfinite().all(), "the model needs autocast"
    return np.concatenate([vectors, boxes]), waits


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("name", SMALL_MODELS)
def test_the_embedder_never_blocks_on_a_copy_and_matches_the_cpus(pretending, name):
    got, waits = pretending(embeddings, name, "cuda", "auto")
    assert not waits and (got * embeddings(name, "cpu")[0]).sum(1).min() > 0.999


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_int8_matches_the_cpus_full_model_and_a_resnet_is_refused(pretending):
    got, _ = pretending(embeddings, "apmg_tiny", "cuda", "int8")
    assert (got * embeddings("apmg_tiny", "cpu")[0]).sum(1).min() > 0.999
    with pytest.raises(ValueError, match="int8 only on a CPU"):
        pretending(embeddings, "mitwa_resnet18", "cuda", "int8")
