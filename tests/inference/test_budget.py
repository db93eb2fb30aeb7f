import pytest
import torch

from prep.inference.devices import TokenBudget, is_out_of_memory

MB = 1 << 20


class Memory:
    """A stand-in for the memory counters of torch.cuda, for GPUs that each hold 100 MB of weights."""

    def __init__(self, monkeypatch, free, cached=0):
        self.peaks = dict.fromkeys(free, 10**12)
        for name, function in {
            "mem_get_info": lambda gpu: (free[gpu], 10**12),
            "memory_allocated": lambda gpu: 100 * MB,
            "memory_reserved": lambda gpu: 100 * MB + cached,
            "max_memory_allocated": lambda gpu: self.peaks[gpu],
            "reset_peak_memory_stats": lambda gpu: self.peaks.update({gpu: 100 * MB}),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    def run(self, budget, tokens, per_token=MB, fixed=0):
        with budget.measuring(tokens):
            for gpu, peak in self.peaks.items():
                self.peaks[gpu] = max(peak, 100 * MB + fixed + tokens * per_token)
        return budget.tokens


def test_batches_take_most_of_the_fullest_gpus_free_and_cached_memory(monkeypatch):
    memory = Memory(monkeypatch, {"cuda:0": 30_000 * MB, "cuda:1": 6000 * MB}, cached=4000 * MB)
    budget = TokenBudget(None, ["cuda:0", "cuda:1"], 1024)
    assert budget.tokens == 2048
    assert memory.run(budget, 2000, MB - 1024) == pytest.approx(7000, abs=1)


def test_a_small_first_batch_does_not_keep_batches_small(monkeypatch):
    memory, budget = Memory(monkeypatch, {"cuda:0": 10_000 * MB}), TokenBudget(None, ["cuda:0"], 1024)
    sizes = [10]
    for _ in range(5):
        sizes.append(memory.run(budget, sizes[-1], fixed=500 * MB))
    assert sizes[1] < 200 and 6000 < sizes[-1] < 7000
    assert memory.run(budget, 10, fixed=500 * MB) == sizes[-1]


@pytest.mark.parametrize(("bytes_per_token", "tokens"), [(1024, 32_768), (65_536, 8192), (1024 * MB, 1)])
def test_a_large_gpu_does_not_mean_unbounded_batches_or_pinned_memory(monkeypatch, bytes_per_token, tokens):
    memory = Memory(monkeypatch, {"cuda:0": 10**12})
    assert memory.run(TokenBudget(None, ["cuda:0"], bytes_per_token), 100) == tokens


def test_a_measurement_never_undoes_an_out_of_memory_error(monkeypatch):
    memory, budget = Memory(monkeypatch, {"cuda:0": 10**12}), TokenBudget(None, ["cuda:0"], 1024)
    budget.lower(1000)
    assert memory.run(budget, 1000) == 1000


@pytest.mark.parametrize(
    ("requested", "device", "tokens"),
    [(50_000, "cuda:0", 50_000), (None, "cpu", 2048), (None, "mps", 16_384)],
)
def test_a_given_size_and_other_devices_are_not_measured(monkeypatch, requested, device, tokens):
    assert Memory(monkeypatch, {"cuda:0": MB}).run(TokenBudget(requested, [device], 1024), 100) == tokens


def test_the_cpu_allocators_own_error_counts_as_out_of_memory():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_out_of_memory(failure.value)
