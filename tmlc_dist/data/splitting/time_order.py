"""Splits in time order: a model is trained on earlier rows and scored on later ones, as it is in use."""

import logging

import numpy as np

from tmlc_dist.data.source import Source
from tmlc_dist.errors import DataError

log = logging.getLogger(__name__)
NEVER_TESTED = -1  # the fold of the earliest rows
_PROBE_FRACTION, _MIN_TEST_FRACTION, _MAX_TEST_FRACTION = 0.2, 0.02, 0.8


def read_timestamps(source: Source) -> np.ndarray | None:
    """Return each row's time, or None without a time column. A row without a time counts as the earliest."""
    if "time" not in source.roles or (values := source.get_key("timestamp")) is None:
        return None
    return np.nan_to_num(np.array(values, np.float64), nan=-np.inf, neginf=-np.inf)


def find_group_times(source: Source, groups: np.ndarray) -> np.ndarray | None:
    """Return, for each row, the time of its group's first row; or None if the splits cannot follow time order."""
    if (times := read_timestamps(source)) is None:
        return None
    first_times = np.full(groups.max() + 1, np.inf)
    np.minimum.at(first_times, groups, np.where(np.isfinite(times), times, np.inf))
    times = np.where(np.isfinite(first_times), first_times, -np.inf)[groups]
    test = source.get_test_mask()
    rows = slice(None) if test is None else ~test
    if obstacle := find_split_obstacle(times[rows], np.unique(source.get_labels()[rows], return_inverse=True)[1]):
        log.warning(f"Rows are held out at random and not by time, because {obstacle}.")
        return None
    return times


def find_split_obstacle(times: np.ndarray, codes: np.ndarray) -> str | None:
    """Return why the latest rows cannot test a model of the earlier ones, or None if they can."""
    is_latest = select_latest_rows(times, _PROBE_FRACTION)
    if not _MIN_TEST_FRACTION <= is_latest.mean() <= _MAX_TEST_FRACTION:
        return "nearly all rows or groups begin at one time"
    is_known = np.isin(codes[is_latest], codes[~is_latest])
    if len(np.unique(codes[is_latest][is_known])) < 2:
        return "the latest rows share fewer than two classes with the earlier ones"
    return None


def select_latest_rows(times: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of about the latest `fraction` of the rows. Equal times stay on one side."""
    return _cut_into_periods(times, np.array([1 - fraction])) > 0 if fraction else np.zeros(len(times), bool)


def assign_time_folds(times: np.ndarray, fold_count: int) -> np.ndarray:
    """Cut the rows into `fold_count` + 1 periods. The first is `NEVER_TESTED`, and the others are folds from 0."""
    periods = _cut_into_periods(times, np.arange(1, fold_count + 1) / (fold_count + 1))
    if periods.max() < fold_count:
        raise DataError(
            f"Too many rows share a time to cut them into {fold_count + 1} periods for {fold_count} folds. Lower "
            "--folds, or pass --time none."
        )
    return (periods + NEVER_TESTED).astype(np.int32)


def _cut_into_periods(times: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return each row's period from 0. A period starts at the distinct time that is nearest to each quantile."""
    values, counts = np.unique(times, return_counts=True)
    if len(values) < 2:
        return np.zeros(len(times), int)
    earlier_fractions = counts.cumsum()[:-1] / len(times)
    starts = np.unique([values[1 + np.abs(earlier_fractions - quantile).argmin()] for quantile in quantiles])
    return np.searchsorted(starts, times, "right")
