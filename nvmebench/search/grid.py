"""The exhaustive strategy: every candidate, in every direction, in shuffled rounds."""

from collections.abc import Sequence

from nvmebench.search.protocol import Budget, Candidate
from nvmebench.search.session import Session, Shape

ROUNDS = 3


def grid(session: Session, shape: Shape, candidates: Sequence[Candidate], reserve: Budget) -> None:
    session.begin("Measuring the grid", ROUNDS * len(candidates) * len(session.weights))
    for number in range(ROUNDS):
        for candidate in session.random.sample(candidates, len(candidates)):
            if candidate.key not in session.failed:
                session.visit([shape.request("grid", candidate.key, op, number) for op in session.weights], reserve)
