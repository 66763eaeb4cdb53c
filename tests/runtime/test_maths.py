"""Each equation against a small case worked in plain Python."""

from math import exp, log, sqrt

import pytest
import torch
from torch import tensor

from edge_adapt.head import maths


def test_mixture_posterior_sums_clusters_by_class_with_one_shared_variance():
    bank = {"cluster_variance": tensor([[0.2, 0.8], [0.4, 9.0]]), "cluster_size": tensor([[3.0, 1], [4, 0]])}
    cosine = tensor([[[0.9, 0.7], [0.8, maths.ABSENT]]])
    shared = (0.2 * 3 + 0.8 + 0.4 * 4) / 8
    first = 0.25 * (exp(-0.2 / shared) + exp(-0.6 / shared))
    second = 0.75 * exp(-0.4 / shared)
    posterior = maths.mixture_posterior(bank, cosine, tensor([[0.25, 0.75]]).log())
    assert posterior[0, 0].item() == pytest.approx(first / (first + second))


def test_prototype_loss_gives_each_cluster_its_own_temperature():
    cosine, temperature = tensor([[[0.9, 0.5], [0.6, 0.2]]]), tensor([[0.1, 0.2], [0.4, 0.5]])
    own, other = exp(-0.1 / 0.1) + exp(-0.5 / 0.2), exp(-0.4 / 0.4) + exp(-0.8 / 0.5)
    loss = maths.prototype_loss(cosine, temperature, tensor([[1.0, 0]]))
    assert loss.item() == pytest.approx(-log(own / (own + other)))


def test_instance_loss_contrasts_the_three_nearest_reliable_frames():
    cosines = [1.0, 0.9, 0.8, 0.75, 0.7, 0.6]
    memory = tensor([[c, sqrt(1 - c * c)] for c in cosines])
    terms = [exp(c / 0.1) for c in cosines[1:]]
    loss = maths.instance_loss(tensor([[1.0, 0]]), memory, tensor([0.0, 1, 1, 1, 1, 1]))
    assert loss.item() == pytest.approx(-log(sum(terms[:3]) / sum(terms)), rel=1e-4)


def test_layer_weights_scale_gradient_agreement_from_zero_to_one():
    reliable = [tensor([1.0, 0]), tensor([[2.0], [0]]), tensor([3.0, 0])]
    unreliable = [tensor([5.0, 0]), tensor([[0.0], [1]]), tensor([-3.0, 4])]
    assert maths.layer_weights(reliable, unreliable).tolist() == pytest.approx([1, 0.6 / 1.6, 0])


def scores(vote_trust, similarity=0.5, handicap=(0.0, 0)):
    t = {
        "classifier": torch.eye(2),
        "classifier_bias": torch.zeros(2),
        "repeat_similarity": tensor(0.95),
        "memory_filled": torch.ones(8),
        "memory_posteriors": tensor([[0.0, 1]] * 6 + [[1.0, 0]] * 2),
        "vote_weight": tensor(2.0),
        "handicap": tensor(handicap),
        "head_trust": torch.ones(2),
        "vote_trust": tensor(vote_trust),
    }
    features = tensor([[1.0, 0.5]])
    return maths.class_scores(t, maths.Encoding(*[features] * 4), torch.full((1, 8), similarity))[0].tolist()


def test_the_vote_counts_against_a_class_as_far_as_it_is_trusted():
    assert scores([0.5, 1.0]) == pytest.approx([1 + 0.5 * 2 * log((0.25 + 0.05) / (0.75 + 0.05)), 0.5], abs=1e-6)


def test_neighbours_cannot_outvote_a_class_that_the_memory_lacks():
    assert scores([0.0, 1.0]) == [1, 0.5]


def test_a_class_that_the_memory_lacks_does_not_win_by_default():
    t = {
        "classifier": torch.eye(3),
        "classifier_bias": torch.zeros(3),
        "repeat_similarity": tensor(0.95),
        "memory_filled": torch.ones(8),
        "memory_posteriors": tensor([[0.0, 0, 1]] * 8),
        "vote_weight": tensor(1.0),
        "handicap": torch.zeros(3),
        "head_trust": torch.ones(3),
        "vote_trust": tensor([1.0, 0, 1]),
    }
    frame = maths.Encoding(*[tensor([[6.0, 5, 0]])] * 4)
    assert maths.class_scores(t, frame, torch.full((1, 8), 0.5)).argmax() == 0


def test_the_handicap_comes_off_a_class_whatever_the_trust():
    assert scores([0.0, 0.0], handicap=(0.75, 0)) == [0.25, 0.5]


def test_repeats_of_a_frame_have_no_vote_on_it():
    assert scores([1.0, 1.0], similarity=0.99) == [1, 0.5]
