"""Jobs that a lossy codec could ruin. Each is played by real ends, by the simulator, and with no link at all."""

import zlib
from typing import NamedTuple

import torch

SIZE, WEIGHT, UPDATE = 8192, 0.05, 0.001
SITES = ("site-1", "site-2")


def noise(*seed):
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(zlib.crc32(repr(seed).encode())))


def rms(tensor):
    return float(tensor.double().square().mean().sqrt())


class Answer(NamedTuple):
    seen: torch.Tensor
    returned: torch.Tensor
    arrived: torch.Tensor


class Round(NamedTuple):
    sent: torch.Tensor
    answers: dict
    used: list
    model: torch.Tensor


class Ordinary:
    key, kind, rounds = "layer.weight", "WEIGHTS", 7

    def start(self):
        return WEIGHT * noise("start")

    def send(self, round, models):
        """`models` has the first model, and the one after each round so far."""
        return models[-1]

    def train(self, site, round, weight):
        return weight + UPDATE * noise(site, round)

    def uses(self, change):
        return True

    def answer(self, site, round, seen):
        trained = self.train(site, round, seen)
        return trained - seen if self.kind == "WEIGHT_DIFF" else trained

    def play(self, exchange=None):
        models, history = [self.start()], []
        for round in range(self.rounds):
            sent = self.send(round, models)
            if exchange:
                answers = exchange(round, sent)
            else:
                answers = {site: Answer(sent, *[self.answer(site, round, sent)] * 2) for site in SITES}
            origin = sent if self.kind == "WEIGHT_DIFF" else 0
            used = [site for site in SITES if self.uses(origin + answers[site].arrived - sent)]
            models.append(origin + sum(answers[site].arrived for site in used) / len(used))
            history.append(Round(sent, answers, used, models[-1]))
        return history


class DroppedByNorm(Ordinary):
    def train(self, site, round, weight):
        return super().train(site, round, weight) + (1e6 * noise("outlier") if (site, round) == ("site-2", 2) else 0)

    def uses(self, change):
        return rms(change) < 3 * UPDATE


class DroppedWhileFineTuning(DroppedByNorm):
    """The outlier is a hundred updates, but small beside the tensor, so it is quantised."""

    def start(self):
        return noise("start")

    def train(self, site, round, weight):
        return weight + UPDATE * noise(site, round) * (100 if (site, round) == ("site-2", 2) else 1)


class RolledBack(DroppedByNorm):
    def send(self, round, models):
        return models[2 if round == 4 else -1]

    def uses(self, change):
        return True


class Reinitialised(Ordinary):
    def send(self, round, models):
        return WEIGHT * noise("again") if round == 3 else models[-1]


class TwoInTurn(Ordinary):
    def send(self, round, models):
        return WEIGHT * noise("second") if round == 1 else models[-2 if round else 0]


class ThreeRelativesInTurn(Ordinary):
    rounds = 9

    def send(self, round, models):
        return models[0] + 0.3 * WEIGHT * noise("relative", round) if round < 3 else models[-3]


class Pruned(Ordinary):
    share = 0.9

    def send(self, round, models):
        return models[-1] * (models[0].abs() > models[0].abs().quantile(self.share)) if round == 2 else models[-1]

    def train(self, site, round, weight):
        return super().train(site, round, weight) * (weight != 0)


class SlightlyPruned(Pruned):
    share = 0.05


class PrunedWithDifferences(SlightlyPruned):
    kind = "WEIGHT_DIFF"


class MaskedAtTheSites(Ordinary):
    def mask(self):
        return noise("mask") > 0

    def train(self, site, round, weight):
        return super().train(site, round, weight) * (self.mask() if round >= 2 else 1)


class SlightlyMaskedAtTheSites(MaskedAtTheSites):
    def mask(self):
        return self.start().abs() > 0.1 * WEIGHT


class MaskedWithDifferences(MaskedAtTheSites):
    kind = "WEIGHT_DIFF"


class KerasVariance(Ordinary):
    """A moving variance, after each 300 steps with momentum 0.99. Some units hardly vary."""

    key = "norm_nvf_3"

    def start(self):
        return torch.ones(SIZE)

    def train(self, site, round, weight):
        batch = (0.01 * (2 * noise("unit")).exp()).clamp(max=1) * (0.02 * noise(site, round)).exp()
        return torch.lerp(batch, weight, 0.99**300)


class Clamped(Ordinary):
    def start(self):
        return super().start().abs()

    def train(self, site, round, weight):
        return super().train(site, round, weight).clamp(min=1e-6)


class ClampedWithDifferences(Clamped):
    kind = "WEIGHT_DIFF"


class Personal(Ordinary):
    def train(self, site, round, weight):
        return super().train(site, round, WEIGHT * noise(site))


class PersonalFromTheSameStart(Ordinary):
    def train(self, site, round, weight):
        return super().train(site, round, self.start() + 0.3 * WEIGHT * noise(site))


class CancellingMasks(Ordinary):
    kind, size = "WEIGHT_DIFF", 7 * WEIGHT

    def train(self, site, round, weight):
        return super().train(site, round, weight) + self.size * noise("mask", round) * (-1) ** SITES.index(site)


class SmallerCancellingMasks(CancellingMasks):
    kind, size = "WEIGHTS", 0.5 * WEIGHT


def _kinds(kind):
    return [kind, *(each for child in kind.__subclasses__() for each in _kinds(child))]


HAZARDS = {kind.__name__: kind() for kind in _kinds(Ordinary)}


def check(name, history, codec="mxfp4"):
    """Against the same job with no link. Half an update is a few times what MXFP4 loses of one.

    `compact` lags by most of an update in each direction, even in ordinary training.
    """
    hazard = HAZARDS[name]
    exact = hazard.play()
    for round, (got, right) in enumerate(zip(history, exact, strict=True)):
        assert got.used == right.used, round
        bound = (1.25 if codec == "compact" else 0.5) * UPDATE + 1e-6 * rms(right.model)
        assert rms(got.model - right.model) < bound, round
        for answer in got.answers.values():
            assert rms(answer.seen - got.sent) < bound, round
            for sent, arrived in ((got.sent, answer.seen), (answer.returned, answer.arrived)):
                assert not arrived[sent == 0].any(), round
                assert sent.min() < 0 or ((arrived >= 0).all() and (arrived[sent > 0] > 0).all()), round
    last, right = history[-1].model, exact[-1].model
    assert (last == 0).sum() >= 0.99 * (right == 0).sum()
    assert right.min() < 0 or last.min() > 0
