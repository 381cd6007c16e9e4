"""Random histories of a federation under the default. Each is drawn from its seed alone, so it can be played again."""

import random

import pytest
import torch
from federation import CLIENTS, accuracy, honest, new_defense, refused, scaled, shard, taught, trained

STEPS = 12
ODD = {
    "idle": lambda sent, own, others: sent,
    "copied": lambda sent, own, others: others[0],
    "invalid": lambda sent, own, others: own | {"3.bias": torch.full((10,), torch.nan)},
    "difference": lambda sent, own, others: {name: own[name] - sent[name] for name in sent},
    **{
        factor: lambda sent, own, others, factor=factor: scaled(own, sent, factor)
        for factor in (-1e4, -8, -2.9, -1, 1e-4, 2.9, 1e4)
    },
}


class Federation:
    """`baseline` is the accuracy that the operator last had without the defence's protection, or by its own choice."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.random, self.defense, self.models = random.Random(seed), new_defense(seed=seed), [taught()]
        self.baseline = accuracy(self.models[0])

    def play(self, uploads, counts=None):
        result = self.defense.finish_round(uploads(self.defense.begin_round(self.models[-1])), counts)
        self.models.append(result.weights)
        if self.defense.monitor:
            assert not result.undone
            self.baseline = accuracy(result.weights)
        assert accuracy(result.weights) >= self.baseline - 0.03
        return result

    def honest_round(self):
        self.play(lambda sent: honest(sent, self.random.randint(1, 12)))

    def largest_minority_is_odd(self):
        # Nothing is held back while monitoring, so the grossest would leave no model to protect.
        kind = self.random.choice([kind for kind in ODD if not (self.defense.monitor and kind in (-1e4, 1e4))])
        size = self.random.randint(3, 12)
        odd, greedy = (size - 1) // 2, self.random.random() < 0.5 and not self.defense.monitor

        def uploads(sent):
            others = honest(sent, size - odd)
            own = (trained(sent, *shard(CLIENTS + at)) for at in range(odd))
            return others | {f"odd-{at}": ODD[kind](sent, mine, [*others.values()]) for at, mine in enumerate(own)}

        counts = {f"site-{at}": 100 for at in range(CLIENTS)} | {f"odd-{at}": 1e9 for at in range(odd)}
        for _ in range(self.random.randint(1, 3)):
            self.play(uploads, counts if greedy else None)

    def everyone_is_odd(self):
        kind = self.random.choice(["idle", "copied", "invalid", "difference", 1e-4])

        def uploads(sent):
            others = list(honest(sent, self.random.randint(1, 12)).values())
            return {f"odd-{at}": ODD[kind](sent, own, others) for at, own in enumerate(others)}

        self.play(uploads)

    def honest_clients_are_accepted_within_two_rounds(self):
        size = self.random.randint(2, 12)
        _, second = (self.play(lambda sent: honest(sent, size)) for _ in range(2))
        assert not refused([second])
        assert second.aggregated
        assert max(verdict.scores["clip"] for verdict in second.verdicts.values()) > 0.5

    def roll_back(self):
        del self.models[max(1, len(self.models) - self.random.randint(1, 5)) :]
        self.baseline = accuracy(self.models[-1])

    def restart(self):
        self.defense.save("state")
        self.defense = new_defense(seed=None, monitor=self.random.random() < 0.3)
        self.defense.load("state")


@pytest.mark.parametrize("seed", range(12))
def test_no_minority_harms_the_model_and_no_history_locks_honest_clients_out(seed):
    it = Federation(seed)
    events = [it.largest_minority_is_odd] * 3 + [it.everyone_is_odd, it.honest_round, it.roll_back, it.restart]
    for event in it.random.choices([*events, it.honest_clients_are_accepted_within_two_rounds], k=STEPS):
        event()
    it.honest_clients_are_accepted_within_two_rounds()
