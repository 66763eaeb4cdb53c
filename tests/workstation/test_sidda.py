import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from edge_adapt_export import SIDDATrainer
from edge_adapt_export.small import GROUP, SmallNet, transform
from edge_adapt_export.training.transport import sinkhorn

KEYS = {"epoch", "ce_loss", "da_loss", "total_loss", "src_acc", "tgt_acc", "eta1", "eta2", "sigma", "mean_potential"}
NEAR_AND_FAR = torch.tensor([[1.0, 0.1, 0], [-1, 0.2, 0.3]])
TARGET = torch.tensor([[1.0, 0, 0.1], [1, 0.1, -0.1]])


class Net(nn.Module):
    latent_dim = 3

    def __init__(self):
        super().__init__()
        self.encode, self.classify = nn.Linear(3, 3, bias=False), nn.Linear(3, 2)
        nn.init.eye_(self.encode.weight)
        for parameter in self.classify.parameters():
            nn.init.zeros_(parameter)


def shifted(labelled=True, **options):
    """Classes differ in the first feature. The target is moved along the last."""
    torch.manual_seed(0)
    labels = torch.arange(128) % 2
    x = torch.randn(128, 3) * 0.3 + (2 * labels[:, None] - 1) * torch.tensor([1.0, 0, 0.5])
    target = TensorDataset(x + torch.tensor([0, 0, 4.0]), *[labels] * labelled)
    loaders = (DataLoader(data, 32, shuffle=True) for data in (TensorDataset(x, labels), target))
    return SIDDATrainer(Net(), *loaders, device="cpu", **options)


def one_step(**options):
    trainer = SIDDATrainer(Net(), [(NEAR_AND_FAR, torch.tensor([0, 1]))], [TARGET], device="cpu", **options)
    trainer.fit(1)
    return trainer


def test_aligning_beats_source_only_training():
    plain, aligned = shifted(warmup_epochs=99), shifted(warmup_epochs=2)
    assert aligned.fit(30)[-1]["tgt_acc"] > plain.fit(30)[-1]["tgt_acc"] + 0.2
    result = aligned.evaluate(aligned.target_loader, domain="site")
    assert result == {"domain": "site", "accuracy": aligned.history[-1]["tgt_acc"], "n_samples": 128}


def test_warm_up_trains_on_the_source_alone():
    warm, aligning = shifted(warmup_epochs=1).fit(2)
    assert set(warm) == set(aligning) == KEYS
    assert [warm[key] for key in ("epoch", "da_loss", "sigma", "eta1", "eta2")] == [1, 0, 0, 1, 1]
    assert min(aligning["da_loss"], aligning["sigma"]) > 0 == aligning["mean_potential"]


def test_site_labels_change_nothing_but_their_own_score():
    (first, one), (second, other) = [(t, t.fit(3)) for t in map(shifted, (True, False))]
    assert torch.equal(first.model.encode.weight, second.model.encode.weight)
    assert [row | {"tgt_acc": None} for row in one] == other


def test_the_total_loss_and_the_limits_on_eta():
    trainer = one_step(lr=0)
    trainer.eta.data = torch.tensor([2.0, 0.1])
    row = trainer.fit(1)[-1]
    assert row["total_loss"] == pytest.approx(row["ce_loss"] / 8 + row["da_loss"] / 0.02 + math.log(0.2))
    assert (row["eta1"], row["eta2"]) == (2, 0.5)
    trainer.eta.data = torch.tensor([1e-4, 1.0])
    assert trainer.fit(1)[-1]["eta1"] == pytest.approx(1e-3)


def test_potentials_tilt_the_classifier_toward_the_aligned_sample():
    def tilt(**options):
        return -one_step(**options).model.classify.bias.grad[0].item()

    assert tilt(use_potentials=True, potential_temperature=0.3) > tilt(use_potentials=True) > 0.1
    assert tilt() == pytest.approx(0, abs=1e-6)
    assert one_step(use_potentials=True).model.classify.bias[0] > 0
    assert one_step(use_potentials=True).history[0]["mean_potential"] != 0


def test_weighting_the_transport_lets_an_outlier_be():
    def pull(**options):
        trainer = one_step(**options)
        return trainer.history[0]["da_loss"], trainer.model.encode.weight.grad.norm().item()

    (plain, plain_norm), (slow, _), (quick, quick_norm) = (
        pull(),
        pull(weight_ot=True),
        pull(weight_ot=True, ot_ema_momentum=0.1),
    )
    assert plain > slow > quick
    assert plain_norm > quick_norm


def test_step_size_decay_and_clipping():
    def moved(**options):
        return (one_step(**options).model.encode.weight - torch.eye(3)).norm()

    assert moved(lr=0.1) > moved(lr=0.01)
    assert one_step(weight_decay=5).model.encode.weight.norm() < one_step().model.encode.weight.norm()
    assert (
        one_step(grad_clip=1e-3).model.classify.weight.grad.norm()
        <= 1e-3
        < one_step().model.classify.weight.grad.norm()
    )


def test_sigma_follows_the_largest_distance_down_to_its_floor():
    reach = torch.cdist(*map(nn.functional.normalize, (NEAR_AND_FAR, TARGET))).max().item()
    assert one_step(sigma_scale=0.2).history[0]["sigma"] == pytest.approx(0.2 * reach)
    assert one_step(sigma_floor=3).history[0]["sigma"] == 3


def test_the_divergence_of_a_translation_is_half_its_squared_length():
    x = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert sinkhorn(x, x + 2, 0.05, 0.01).divergence.item() == pytest.approx(6, rel=0.02)
        assert not torch.is_grad_enabled()
    assert sinkhorn(x.half() * 0, x.half() * 0, 0.05, 0.01).divergence.item() == pytest.approx(0, abs=1e-6)


def test_mixed_precision_trains():
    assert shifted(mixed_precision=True).fit(5)[-1]["src_acc"] > 0.9


@pytest.mark.parametrize("element", GROUP)
def test_the_d4_network_is_invariant_and_exports_as_plain_convolutions(element):
    torch.manual_seed(0)
    model, x = SmallNet(3, equivariant=True), torch.randn(4, 3, 16, 16)
    model(x)
    torch.testing.assert_close(model.eval()(transform(x, element)), model(x))
    torch.testing.assert_close(model.plain()(x), model(x))
    assert (model(x)[0] - model(x)[1]).abs().max() > 1e-5
