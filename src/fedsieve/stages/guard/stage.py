from dataclasses import dataclass
import torch
from fedsieve.core import geometry
from fedsieve.core.stage import Stage
from fedsieve.core.verdict import Verdict
from fedsieve.stages.guard.yardstick import Yardstick
@dataclass(frozen=True)
class Guard(Stage):
    def review(self, context, cohort, outcome):
        server=context.server; x=server.held[:256]
        Z=lambda w: server.replica.load(w).predict(x)
        own=torch.stack([Z(cohort.weights(c)) for c in cohort]); Y=Yardstick(Z(context.before),own)
        f=torch.stack([geometry.folded(cohort.delta(c)[server.layout.parameters],32749) for c in cohort]).double()
        cos=geometry.cosines(f@f.T).fill_diagonal_(torch.nan)
        z=Z(outcome(list(cohort))); out={}
        for i,c in enumerate(cohort):
            zz=Z(outcome([k for k in cohort if k!=c]))
            out[c]=Verdict(scores=dict(lost=Y.lost(own[i]),scr=Y.scrambled(own[i]),mer=Y.merged(own[i])[0],agree=float(cos[i].nanmedian()),rel=float(cos[i].square().nanmean().sqrt()*f.shape[1]**.5),agg=Y.lost(z),gain=Y.fit(zz)-Y.fit(z)))
        return out
