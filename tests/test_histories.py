"""Random histories of a federation under the default. Seeded, so that a failure can be played again."""

import tempfile
from pathlib import Path

import torch
from federation import CLIENTS, accuracy, honest, new_defense, refused, scaled, shard, taught, trained
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

ODD = {
    "idle": lambda sent, own, others: sent,
    "copied": lambda sent, own, others: others[0],
    "invalid": lambda sent, own, others: own | {"3.bias": torch.full((10,), torch.nan)},
    "difference": lambda sent, own, others: {name: own[name] - sent[name] for name in sent},
    **{
        f"times {factor}": lambda sent, own, others, factor=factor: scaled(own, sent, factor)
        for factor in (-1e4, -8, -2.9, -1, 1e-4, 2.9, 1e4)
    },
}


class Federation(RuleBasedStateMachine):
    """`baseline` is the accuracy that the operator last had without the defence's protection, or by its own choice."""

    @initialize(seed=st.integers(0, 1000))
    def start(self, seed):
        torch.manual_seed(seed)
        self.defense, self.models = new_defense(seed=seed), [taught()]
        self.baseline = accuracy(self.models[0])

    def play(self, uploads, counts=None):
        result = self.defense.finish_round(uploads(self.defense.begin_round(self.models[-1])), counts)
        self.models.append(result.weights)
        assert not (self.defense.monitor and result.undone)
        if self.defense.monitor:
            self.baseline = accuracy(result.weights)
        assert accuracy(result.weights) >= self.baseline - 0.03
        return result

    @rule(size=st.integers(1, 12))
    def honest_round(self, size):
        self.play(lambda sent: honest(sent, size))

    @rule(size=st.integers(3, 12), kind=st.sampled_from(list(ODD)), rounds=st.integers(1, 3), greedy=st.booleans())
    def largest_minority_is_odd(self, size, kind, rounds, greedy):
        odd = (size - 1) // 2
        if self.defense.monitor and kind.endswith("000.0"):
            return  # nothing is held back while monitoring, so this would leave no model to protect

        def uploads(sent):
            others = honest(sent, size - odd)
            own = (trained(sent, *shard(CLIENTS + at)) for at in range(odd))
            return others | {f"odd-{at}": ODD[kind](sent, mine, [*others.values()]) for at, mine in enumerate(own)}

        counts = {f"site-{at}": 100 for at in range(CLIENTS)} | {f"odd-{at}": 1e9 for at in range(odd)}
        for _ in range(rounds):
            self.play(uploads, counts if greedy and not self.defense.monitor else None)

    @rule(size=st.integers(1, 12), kind=st.sampled_from(["idle", "copied", "invalid", "difference", "times 0.0001"]))
    def everyone_is_odd(self, size, kind):
        def uploads(sent):
            others = list(honest(sent, size).values())
            return {f"odd-{at}": ODD[kind](sent, own, others) for at, own in enumerate(others)}

        self.play(uploads)

    @rule(size=st.integers(2, 12))
    def honest_clients_are_accepted_within_two_rounds(self, size):
        _, second = (self.play(lambda sent: honest(sent, size)) for _ in range(2))
        assert not refused([second])
        assert second.aggregated
        assert max(verdict.scores["clip"] for verdict in second.verdicts.values()) > 0.5

    @precondition(lambda self: len(self.models) > 1)
    @rule(back=st.integers(1, 5))
    def roll_back(self, back):
        del self.models[max(1, len(self.models) - back) :]
        self.baseline = accuracy(self.models[-1])

    @rule(monitor=st.booleans())
    def restart(self, monitor):
        with tempfile.TemporaryDirectory() as folder:
            self.defense.save(Path(folder, "state"))
            self.defense = new_defense(seed=None, monitor=monitor)
            self.defense.load(Path(folder, "state"))


TestFederation = Federation.TestCase
TestFederation.settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    stateful_step_count=12,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
