"""From findings, a judgement and votes to an evaluation. Each stage can only take a pass away."""

from msgspec.structs import replace

from refold.ouroboros.evidence import UNSUPPORTED, exhibits
from refold.ouroboros.lineage import Generation, Lineage
from refold.ouroboros.results import PASSING_SCORE, EvaluationResult, Opinion, Verdict

DOUBT = 0.3
MIN_VOTES = 2
APPROVAL = 0.66


def evaluate(lineage: Lineage) -> EvaluationResult | None:
    """The latest generation's evaluation, or None while it needs the judge or the voters."""
    latest = lineage.generations[-1]
    mechanical = _mechanical(latest)
    if not mechanical.mechanical_pass:
        return mechanical
    if (judgement := latest.judgement) is None:
        return _judged_before(lineage)
    if judgement.unusable:
        note = f"The judge's reply is unusable: {judgement.unusable}."
        return replace(mechanical, semantic_pass=False, degraded=True, notes=(note,))
    semantic = _semantic(judgement)
    if not judgement.approves or not (fired := triggers(lineage, judgement)):
        return semantic
    return _consensus(replace(semantic, triggers=fired), latest.votes) if latest.votes else None


def _share(verdicts: tuple[Verdict, ...]) -> float:
    return sum(verdict.met is True for verdict in verdicts) / len(verdicts)


def _mechanical(generation: Generation) -> EvaluationResult:
    failed = [finding for finding in generation.findings if not finding.passed]
    verdicts = []
    for criterion in generation.seed.acceptance_criteria:
        key = criterion.semantic_ac_key
        hints = dict.fromkeys(finding.hint for finding in failed if finding.key == key)
        met = False if hints else True if criterion.is_checked else None
        verdicts.append(Verdict(key, met, "mechanical", " ".join(hints)))
    return EvaluationResult(
        not failed,
        score=0.5 * _share(tuple(verdicts)),
        notes=tuple(finding.hint for finding in failed if not finding.key),
        verdicts=tuple(verdicts),
    )


def _judged_before(lineage: Lineage) -> EvaluationResult | None:
    """Asking again about the same work would only give a judge another chance to slip.

    That work failed, and criteria are only ever added, so it fails still.
    """
    *earlier, latest = lineage.generations
    shown = exhibits(latest)
    for each in earlier:
        if each.judgement and each.evaluation and exhibits(each) == shown:
            return replace(each.evaluation, reused_from=each.seed.generation)
    return None


def _semantic(judgement: Opinion) -> EvaluationResult:
    score, notes = judgement.score, []
    if score < PASSING_SCORE:
        notes.append(f"The judge scored the work {score:.2f}, and {PASSING_SCORE} is needed.")
    if not judgement.compliant:
        notes.append("The work breaks a constraint.")
    if not judgement.approves:
        unsupported = any(verdict.reason == UNSUPPORTED for verdict in judgement.verdicts)
        score = min(score, 0.5 if unsupported else 0.7, _share(judgement.verdicts))
    return EvaluationResult(True, judgement.approves, None, score, (*notes,), judgement.verdicts)


def triggers(lineage: Lineage, judgement: Opinion) -> tuple[str, ...]:
    """The reasons not to take a pass on one judge's word."""
    first, latest = lineage.generations[0].seed, lineage.generations[-1]
    seed = latest.seed
    asks = [(each.acceptance_criteria, each.constraints) for each in (first, seed)]
    fired = {
        "requested": lineage.terms.consensus,
        "a criterion has no check": not all(c.is_checked for c in seed.acceptance_criteria),
        "the seed changed": asks[0] != asks[1],
        "the ontology changed": set(seed.ontology) != set(first.ontology),
        "drift": judgement.drift > DOUBT,
        "the judge is uncertain": judgement.uncertainty > DOUBT,
        "a persona's advice": latest.evolution is not None and latest.evolution.persona is not None,
    }
    return tuple(name for name, fires in fired.items() if fires)


def _consensus(semantic: EvaluationResult, votes: tuple[Opinion, ...]) -> EvaluationResult:
    usable = [vote for vote in votes if not vote.unusable]
    approving = sum(vote.approves for vote in usable)
    note = f"{approving} of {len(usable)} usable votes approve."
    if len(usable) >= MIN_VOTES and approving >= APPROVAL * len(usable):
        return replace(semantic, consensus_pass=True, notes=(note,))
    objections = {
        verdict.key: replace(verdict, stage="consensus")
        for vote in usable
        for verdict in vote.verdicts
        if not verdict.met
    }
    verdicts = tuple(objections.get(verdict.key, verdict) for verdict in semantic.verdicts)
    return replace(
        semantic,
        consensus_pass=False,
        score=min(0.7, _share(verdicts)),
        notes=(note,),
        verdicts=verdicts,
        degraded=len(usable) < MIN_VOTES,
    )
