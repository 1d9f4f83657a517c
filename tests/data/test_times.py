from datetime import UTC, date, datetime, time

import numpy as np
import pyarrow as pa
import pytest

from tmlc_dist.data.times import infer_date_order, is_time_column, parse_times
from tmlc_dist.errors import DataError

MIDNIGHT = datetime(2024, 5, 17, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "text",
    ["2024-05-17", "2024/5/17", "17.05.2024", "17.05.24", "5/17/24", "17-May-24", "May 17th, 2024", "17MAY2024",
     "Friday, 17 May 2024", "2024年5月17日", " 2024-05-17T00:00:00.000Z", "5/17/2024 12:00 AM"],
)  # fmt: skip
def test_spellings_of_one_date_are_equal(text):
    assert is_time_column([text])
    np.testing.assert_array_equal(parse_times([text, None, "NA"], None).utc, [MIDNIGHT, np.nan, np.nan])


def test_time_zones_give_local_and_utc_times():
    typed = pa.array([datetime(2024, 5, 17, 20, tzinfo=UTC)]).cast(pa.timestamp("ns", "America/New_York"))
    for cells in (typed, ["2024-05-17T16:00:00-04:00"], ["17 May 2024 4:00 pm -0400"]):
        local, utc = parse_times(cells, None)
        assert (local[0] - MIDNIGHT, utc[0] - MIDNIGHT) == (16 * 3600, 20 * 3600)


def test_typed_dates_and_times_equal_their_text():
    assert parse_times(pa.array([date(2024, 5, 17)]), None).utc[0] == MIDNIGHT
    assert parse_times(pa.array([time(9, 30, 1)]), None).utc[0] == parse_times(["9:30:01"], None).utc[0] == 34_201


@pytest.mark.parametrize("text", ["1.2.10", "2024", "17", "1,8,10", "1 2 2024", "May", "see you at 10:30", "10.0.0.1"])
def test_other_values_are_not_times(text):
    assert not is_time_column([text])


def test_day_and_month_are_never_guessed():
    assert infer_date_order([["01/02/2024"]]) is None
    assert infer_date_order([["01/02/2024"], ["01/13/2024"]]) == "mdy"
    with pytest.raises(DataError, match=r"1, column 'opened': '01/02/2024' is ambiguous.*--date-order"):
        parse_times(["02/02/2024", "01/02/2024"], None, "opened")
    with pytest.raises(DataError, match="'01/13/2024' is not a date or a time in the order dmy"):
        parse_times(["01/13/2024"], "dmy")
