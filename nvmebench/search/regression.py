"""Bayesian linear regression on a handful of launches: the priors count until the launches say otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Term:
    """One quantity of a candidate, and what is believed of its coefficient before any launch."""

    value: float
    mean: float
    deviation: float


@dataclass(frozen=True)
class Point:
    # Launches with the same name share the error that the terms leave, `own_deviation`.
    name: object
    terms: Sequence[Term]
    own_deviation: float


class Regression:
    def __init__(self, points: Sequence[Point], measured: Sequence[float], noise: Sequence[float]) -> None:
        self._points = points
        self._scaled = np.array([self._scale(point) for point in points])
        covariance = np.array([self._covariance(point) for point in points]) + np.diag(np.square(noise))
        self._inverse = np.linalg.inv(covariance)
        self._weights = self._inverse @ (np.array(measured) - [self._prior(point) for point in points])

    @staticmethod
    def _prior(point: Point) -> float:
        return sum(term.value * term.mean for term in point.terms)

    @staticmethod
    def _scale(point: Point) -> np.ndarray:
        return np.array([term.value * term.deviation for term in point.terms])

    def _covariance(self, point: Point) -> np.ndarray:
        own = np.array([point.own_deviation**2 * (other.name == point.name) for other in self._points])
        return np.asarray(self._scaled @ self._scale(point) + own)

    def mean(self, point: Point) -> float:
        return self._prior(point) + float(self._covariance(point) @ self._weights)

    def deviation_from(self, point: Point, other: Point) -> float:
        """Of the difference between the two."""
        if point.name == other.name:
            return 0.0
        apart, shared = self._scale(point) - self._scale(other), self._covariance(point) - self._covariance(other)
        variance = apart @ apart + point.own_deviation**2 + other.own_deviation**2 - shared @ self._inverse @ shared
        return float(np.sqrt(max(0.0, variance)))
