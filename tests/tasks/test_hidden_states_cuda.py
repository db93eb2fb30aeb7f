"""The CUDA path: on a stand-in for CUDA's streams everywhere, and on a GPU where there is one."""

import contextlib
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

import prep
from prep.inference import transformers_backend
from prep.inference.devices import CudaTransfers
from tests.tasks.test_hidden_states import error, save_samples

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")


def make_job(count, longest, hidden):
    """Write a model and samples, and return the rows."""
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=8, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 256, rng.integers(longest // 2, longest)).tolist() for _ in range(count)]
    save_samples(rows := [*rows, rows[0][:5]])
    return rows


def run(device, **keys):
    prep.run(
        "hidden_states", input="samples", model="./model", out="out", device=device, tracking="none", **keys
    )


def worst_error(rows, device):
    """Compare every file with its row run alone in float32."""
    reference, errors = transformers.AutoModel.from_pretrained("model").to(device), []
    reference.norm = torch.nn.Identity()
    for number, ids in enumerate(rows):
        with torch.inference_mode():
            layers = reference(torch.tensor([ids], device=device), output_hidden_states=True).hidden_states
        stored = load_file(f"out/hs_{number}.safetensors")
        states = stored["hidden_states"].float() * stored.get("hidden_states_scales", 1)
        errors.append(error(states, torch.stack([layers[at][0] for at in (2, 4, 5, 8)], dim=1).cpu()))
    return np.max(errors)


class LateCuda(TorchFunctionMode):
    """A stand-in for CUDA on CPU tensors, which takes the worst order that CUDA's rules allow.

    A copy on the second stream happens only when an event after it is waited for. It yields wrong values unless
    that stream waited for the model's, and unless the source was recorded on it.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.lock, self.queue, self.copied = threading.Lock(), [], 0
        self.current, self.ready, self.failure = "model", True, None
        self.pinned, self.recorded = [], []
        cuda = self

        class Stream:
            def __init__(self, device):
                pass

            def wait_stream(self, other):
                cuda.ready |= other == "model"

        class Event:
            def __init__(self, blocking):
                self.copies = 0

            def record(self, stream):
                self.copies = len(cuda.queue) if isinstance(stream, Stream) else 0

            def synchronize(self):
                cuda.run_copies(self.copies)

        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *pair: self.recorded.append(pair))
        monkeypatch.setattr(torch.cuda, "Stream", Stream)
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "stream", self.on_stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.current)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(transformers_backend, "transfers_for", CudaTransfers)

    @contextlib.contextmanager
    def on_stream(self, stream):
        self.current = stream
        yield
        self.current = "model"

    def run_copies(self, count):
        if self.failure:
            raise self.failure
        with self.lock, torch.inference_mode():
            for buffer, source, safe in self.queue[self.copied : count]:
                buffer.copy_(source) if safe else buffer.fill_(1)
            self.copied = max(self.copied, count)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "pin_memory":
            return args[0].clone()
        if kwargs.pop("pin_memory", False):
            self.pinned.append(func(*args, **kwargs).fill_(1))
            return self.pinned[-1]
        if name == "copy_" and self.current != "model":
            buffer, source = args
            # Otherwise CUDA would make the host wait, or go through a temporary tensor.
            assert kwargs == {"non_blocking": True} and any(buffer is each for each in self.pinned)
            assert source.is_contiguous() and source.dtype == buffer.dtype
            recorded = any(each is source and stream is self.current for each, stream in self.recorded)
            return self.queue.append((buffer, source, self.ready and recorded))
        if name in ("copy_", "to"):  # the model's stream has new work
            self.ready = False
        return func(*args, **kwargs)


@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 1e-5), (True, 0.04)])
def test_states_are_right_however_late_the_second_stream_copies_them(monkeypatch, fp8, tolerance):
    rows = make_job(12, 20, 16)
    with LateCuda(monkeypatch) as cuda:
        run("cpu", dtype="float32", fp8=fp8, backend={"batch_tokens": 40})
    assert cuda.copied == len(cuda.queue) > 3
    assert worst_error(rows, "cpu") < tolerance


def test_an_error_that_the_gpu_reports_late_fails_the_rows_and_writes_none(monkeypatch):
    make_job(4, 20, 16)
    with LateCuda(monkeypatch) as cuda, pytest.raises(prep.PrepError, match=r"row 0: .*device-side assert"):
        cuda.failure = RuntimeError("CUDA error: device-side assert triggered")
        run("cpu")
    assert not list(Path("out").glob("hs_*"))


@needs_gpu
@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({"dtype": "float32"}, 1e-3),
        ({"dtype": "float32", "backend": {"batch_tokens": 1000}}, 1e-3),
        ({"dtype": "bfloat16"}, 0.03),
        ({"dtype": "float16"}, 0.01),
        ({"dtype": "bfloat16", "fp8": True}, 0.05),
    ],
)
def test_states_from_a_gpu_equal_those_of_one_row_at_a_time(keys, tolerance):
    rows = make_job(200, 500, 256)
    run("cuda:0", **keys)
    assert worst_error(rows, "cuda:0") < tolerance


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="There are fewer than two CUDA devices.")
@pytest.mark.parametrize("device", ["cuda:1", ["cuda:0", "cuda:1"]])
def test_the_model_may_be_on_another_gpu_or_spread_over_two(device):
    rows = make_job(200, 500, 256)
    run(device, dtype="float32")
    assert worst_error(rows, "cuda:0") < 1e-3


@needs_gpu
def test_a_gpu_that_runs_out_of_memory_halves_the_batch_and_goes_on(capsys):
    rows = make_job(200, 500, 256)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(0) + (300 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info(0)[1], 0)
    try:
        run("cuda:0", dtype="float32", backend={"batch_tokens": 100_000})
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 0)
    assert "Out of memory; batches now hold" in capsys.readouterr().err
    assert worst_error(rows, "cuda:0") < 1e-3
