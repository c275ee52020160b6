"""One model in a bake-off: a run of an arm, an existing candidate, or another system."""

from dataclasses import dataclass, field
from typing import Any

from zoo.bakeoff.plan import Plan
from zoo.data.rows import Row
from zoo.model.decider import Decider
from zoo.model.spec import Spec
from zoo.packages.loading import Model
from zoo.packages.shelf import adopt, reference
from zoo.plugins import Device
from zoo.progress import duration, say
from zoo.scoring.endpoint import Endpoint
from zoo.scoring.metrics import metrics
from zoo.scoring.predictions import Prediction
from zoo.scoring.remote import RemoteScorer
from zoo.scoring.scorer import Scorer
from zoo.training.run import Run


@dataclass
class Entrant:
    source: Run | Model | Endpoint
    scorer: Scorer | RemoteScorer
    reused: bool = True
    faults: list[str] = field(default_factory=list)
    predictions: dict[str, list[Prediction]] = field(default_factory=dict)
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    digest: str = ""
    """Of its package. Another system has none."""

    @property
    def spec(self) -> Spec | None:
        return self.scorer.weights.spec if isinstance(self.scorer, Scorer) else None

    @property
    def answerer(self) -> Decider | RemoteScorer:
        return self.scorer.decider if isinstance(self.scorer, Scorer) else self.scorer

    def score(self, split: str, rows: list[Row], rules: str) -> None:
        if rows:
            self.predictions[split] = self.scorer.predictions(rows, split)
            self.scores[split] = metrics(self.predictions[split], rules)

    def package(self) -> None:
        if isinstance(self.source, Run) and isinstance(self.scorer, Scorer):
            self.digest = self.source.package(self.scorer, self.scores)
        elif isinstance(self.source, Model):
            self.digest = adopt(self.source.folder, self.source.digest)

    def result(self, name: str) -> dict[str, Any]:
        run = self.source if isinstance(self.source, Run) else None
        spec, own = self.spec, reference(f"{name}.s{run.seed}" if run else name, self.digest)
        return {
            "seed": run and run.seed,
            "candidate": self.source.reference if isinstance(self.source, Endpoint) else own,
            "reused": self.reused,
            **{split: self.scores.get(split) for split in ("selection", "test", "unseen")},
            "temperatures": spec.temperatures if spec else {},
            "faults": self.faults,
            "image_temperatures": spec.image_temperatures if spec else {},
            "training": run and run.effort,
            "text": run and run.text_scores(),
        }


def enter(plan: Plan, arm: str, device: Device) -> list[Entrant]:
    """Train and calibrate each of an arm's runs, and score them on the selection rows."""
    source, entrants = plan.arms[arm], []
    for seed in plan.seeds(arm) or [0]:
        if isinstance(source, Model):
            entrant = Entrant(source, source.scorer(device.name, device.dtype))
        elif isinstance(source, Endpoint):
            entrant = Entrant(source, RemoteScorer(source), reused=False)
        else:
            run = Run(source, plan.splits, seed, device, f"{arm}, seed {seed}")
            reused = run.train()
            say(f"{run.title}: " + ("reused" if reused else f"trained in {duration(run.effort['seconds'])}"))
            scorer, faults = run.calibrated()
            entrant = Entrant(run, scorer, reused, faults)
        entrant.score("selection", plan.splits.selection, plan.rules)
        entrant.scorer.release()
        entrants.append(entrant)
    return entrants
