"""FLTrust (Cao et al., 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.core import outputs
from fedsieve.core.cohort import Cohort
from fedsieve.core.server import Server
from fedsieve.core.stage import Context, Findings, Need, Stage, require
from fedsieve.core.verdict import Decision, Verdict


@dataclass(frozen=True)
class FLTrust(Stage):
    """Gives each update the length of the server's own, and weighs it by its cosine with it.

    `lr` and `epochs` set the server's SGD on its labelled samples, and so the size of every step.
    """

    needs = (Need.TRAINING,)

    lr: float = 0.02
    epochs: int = 8

    def __post_init__(self) -> None:
        require(self.lr > 0, "lr", self.lr, "positive")
        require(self.epochs >= 1, "epochs", self.epochs, "at least 1")

    def check(self, server: Server) -> None:
        if server.labels is None or len(server.labels) < 2:
            raise ValueError("fltrust needs two or more samples= and their labels=, to train its own update.")
        server.examples("fltrust")

    def own_update(self, context: Context) -> Tensor:
        """The server's change to the parameters."""
        server, generator = context.server, context.generator()
        assert server.samples is not None and server.labels is not None
        model = server.new_replica().load(context.sent)
        model.module.train()
        optimizer = torch.optim.SGD([parameter.requires_grad_() for parameter in model.trainable], self.lr, 0.9)
        for _ in range(self.epochs):
            for batch in torch.randperm(len(server.labels), generator=generator).tensor_split(
                -(-len(server.labels) // 64)
            ):
                optimizer.zero_grad()
                outputs.loss(model(server.samples[batch]), server.labels[batch]).backward()
                optimizer.step()
        return (model.weights() - context.sent)[server.layout.parameters].nan_to_num(0, 0, 0)

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        parameters, own = context.server.layout.parameters, self.own_update(context)
        context.state["length"] = float(own.norm())
        findings = {}
        for client in cohort:
            trust = max(0.0, float(functional.cosine_similarity(cohort.delta(client)[parameters], own, 0, 1e-18)))
            decision, verb = (Decision.ACCEPTED, "agrees") if trust else (Decision.REJECTED, "does not agree")
            findings[client] = Verdict(decision, f"It {verb} with the server's own update.", {"trust": trust})
        return findings

    def repair(self, context: Context, cohort: Cohort, verdicts: Findings) -> Findings:
        for client, verdict in verdicts.items():
            if verdict.scores["trust"] and cohort.norm(client):
                cohort.counts[client] = verdict.scores["trust"]
                cohort.scale(client, context.state["length"] / cohort.norm(client), context.server.layout.parameters)
        return {}
