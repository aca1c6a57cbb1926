"""A calibration that was stopped goes on from its journal, and shows its phases."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from tiny_models import Mixed, tokens

import torchq
from torchq._calibration import jobs, journal, progress, sensitivity

CASES = {
    "int4": {"recipe": "int4"},
    "rot4": {"recipe": "rot4"},
    "static": {"recipe": "int8-static"},
    "max_bytes": {"recipe": "rot4", "max_bytes": 50_000},
}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_SECONDS", 0)


def run(source, folder, stop=None, batch=None, **options):
    """Returns the state, and how many matrices it rounded. It is stopped after `stop` of them."""
    rounded, real = [], jobs.quantize_weights

    def counted(*arguments):
        if len(rounded) == stop:
            raise KeyboardInterrupt
        rounded.append(1)
        return real(*arguments)

    batches = [tokens(8) if batch is None else batch, tokens(3)]
    with mock.patch.object(jobs, "quantize_weights", counted):
        model = copy.deepcopy(source)
        torchq.quantize_model(model, calibration=batches, journal=folder, **options)
    return model.state_dict(), len(rounded)


def stopped(source, folder, **options):
    with pytest.raises(KeyboardInterrupt):
        run(source, folder, stop=4, **options)
    assert list(folder.iterdir())


@pytest.mark.parametrize("case", CASES)
def test_a_second_run_does_only_the_rest_and_gives_the_same_bits(tmp_path, case):
    source, folder = Mixed(64), tmp_path / "journal"
    expected, count = run(source, None, **CASES[case])
    stopped(source, folder, **CASES[case])
    with mock.patch.object(sensitivity, "probe") as probe:
        found, rest = run(source, folder, **CASES[case])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert rest == count - 4 and not probe.called and not folder.exists()


@pytest.mark.parametrize("change", ["weight", "buffer", "batch", "recipe", "skip"])
def test_another_job_takes_nothing_from_the_journal(tmp_path, change):
    source = Mixed(64)
    stopped(source, tmp_path, recipe="int4")
    before = set(tmp_path.iterdir())
    options = {"batch": tokens(9), "recipe": "int5", "skip": "narrow"}
    options = {"recipe": "int4"} | {name: x for name, x in options.items() if name == change}
    if tensor := {"weight": "narrow.weight", "buffer": "norm.running_var"}.get(change):
        source.state_dict()[tensor].view(-1)[-1] += 0.01
    assert run(source, tmp_path, **options)[1] == run(source, None, **options)[1]
    assert set(tmp_path.iterdir()) == before


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(6)))
        self.gain, self.one = torch.ones(2000), torch.nn.Buffer(torch.ones(1, 2)[:, 0])

    def forward(self, left=None, right=None):
        x = -right if left is None else getattr(left, "rows", left)
        return self.layers(torch.as_tensor(x) * self.gain[1000])


@pytest.mark.parametrize("change", ["key", "attribute", "object", "array", "nothing"])
def test_a_change_that_no_text_would_show_is_noticed(tmp_path, change):
    source, x = Reader(), torch.randn(99, 32)
    holder = {"object": SimpleNamespace(rows=x), "array": x.numpy()}.get(change, x)

    def quantize(key):
        options = {"calibration": [{key: holder}], "journal": tmp_path}
        torchq.quantize_model(copy.deepcopy(source), "int4", **options)

    with mock.patch.object(journal.Journal, "discard"):
        quantize("left")
    x[50, 16] += change in ("object", "array")
    source.gain[1000] += change == "attribute"
    with mock.patch.object(jobs, "quantize_weights", wraps=jobs.quantize_weights) as rounding:
        quantize("right" if change == "key" else "left")
    assert rounding.call_count == (0 if change == "nothing" else 6)


def test_a_folder_that_never_had_an_entry_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_SECONDS", 1e6)
    run(Mixed(64), tmp_path, recipe="int4")
    assert tmp_path.is_dir()


def test_a_damaged_entry_is_named(tmp_path):
    source = Mixed(64)
    stopped(source, tmp_path, recipe="int4")
    (path := next(tmp_path.iterdir())).write_bytes(b"cut short")
    with pytest.raises(ValueError, match=f"{path.name}, so delete it"):
        run(source, tmp_path, recipe="int4")


def test_a_short_run_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_SECONDS", 1e6)
    with pytest.raises(KeyboardInterrupt):
        run(Mixed(64), tmp_path / "journal", stop=4, recipe="int4")
    assert not list(tmp_path.iterdir())


def test_a_journal_that_cannot_be_written_is_refused_before_any_change(tmp_path):
    (tmp_path / "file").touch()
    model = Mixed(64)
    with pytest.raises(OSError, match="file"):
        torchq.quantize_model(model, "int4", calibration=[tokens()], journal=tmp_path / "file")
    assert type(model.narrow) is torch.nn.Linear


def test_each_phase_is_shown_with_its_place(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    torchq.quantize_model(
        Mixed(64), calibration=[tokens(), "auto"], example=tokens(), max_bytes=6e4
    )
    shown = capsys.readouterr().err
    for place, phase in enumerate(progress.Phase, 1):
        assert f"{phase.value} ({place} of 5)" in shown
    torchq.quantize_model(Mixed(64), calibration=[tokens()], progress=False)
    assert not capsys.readouterr().err
