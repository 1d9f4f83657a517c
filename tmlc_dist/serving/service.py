"""Maps JSON request bodies to JSON response bodies, independently of HTTP."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from pydantic_core import from_json, to_json

from tmlc_dist.data import View, from_rows
from tmlc_dist.data.encoders.image import ImageEncoder
from tmlc_dist.data.encoders.number import NumberEncoder
from tmlc_dist.data.names import GROUP, ID, filter_by_role, normalize_name
from tmlc_dist.ensemble.model import Model
from tmlc_dist.ensemble.predictions import build_prediction_table
from tmlc_dist.ensemble.serialization import serialize_model
from tmlc_dist.errors import DataError
from tmlc_dist.serving.metrics import ServerMetrics
from tmlc_dist.serving.monitoring import DriftMonitor
from tmlc_dist.support.torch_state import limit_threads
from tmlc_dist.uncertainty.policy import Policy

MAX_ROWS = 10_000
MAX_IMAGES = 64  # forward passes per request. A few bytes can hold an image
MAX_TEXT_LENGTH = 500_000  # characters in one text cell. N-gram extraction needs about 200 bytes per character
MAX_CELLS = 2**23  # in a request's views and response. A short row of nulls can expand to many cells
CELLS_PER_CLASS = 8  # a probability in JSON takes the memory of several features
MIN_THREADED_CELLS = 2**18  # below this, thread synchronization costs more than it saves
_FORMAT_HINT = 'Send JSON of the form {"rows": [{column: value}, ...]}'


class MalformedRequestError(DataError):
    """The body is not JSON."""


class RequestTooLargeError(DataError):
    """The request exceeds the limit on bytes, rows or text length."""


class PredictionService:
    def __init__(self, model: Model, policy: Policy) -> None:
        self._model, self._policy = model, policy
        self._model_id = serialize_model(model)[0]["checksum"]
        self._model_keys = {name for view in model.schema for name in (view.name, *view.columns)}
        image_views = [view for view in model.schema if isinstance(view.dedicated_encoder, ImageEncoder)]
        text_views = [view for view in model.schema if view.dedicated_encoder and view not in image_views]
        self._text_keys = {normalize_name(name) for view in text_views for name in (view.name, *view.columns)}
        feature_count = sum(view.width for view in model.schema if not view.holds_counts)
        self._cells_per_row = feature_count + CELLS_PER_CLASS * len(model.classes)
        self.max_rows = max(
            1, min(MAX_IMAGES // len(image_views) if image_views else MAX_ROWS, MAX_CELLS // self._cells_per_row)
        )
        self.drift_monitor = DriftMonitor(model, policy)
        self.metrics = ServerMetrics(model.classes.tolist())
        # Warm-up: load the compiled kernels and any pretrained model before the first request.
        row = {view.name: [e.example_value for e in view.encoders] or [0] * view.width for view in model.schema}
        opinion = model.predict_opinion(from_rows([row], model.schema), policy)
        self._response_columns = ["id", *build_prediction_table(model, opinion).column_names]

    def describe_schema(self) -> dict[str, Any]:
        """Return the request and response formats, for GET /schema."""
        return {
            "model_id": self._model_id,
            "views": [_describe_view(view) for view in self._model.schema],
            "classes": self._model.classes.tolist(),
            "answer_columns": self._response_columns,
            "max_rows": self.max_rows,
            "max_text_length": MAX_TEXT_LENGTH,
        }

    def predict_batch(self, bodies: Sequence[bytes]) -> list[bytes]:
        """Return one response per request. If any request is invalid, raise and record no row."""
        requests = [_parse_rows(body) for body in bodies]
        rows = list(chain.from_iterable(requests))
        if len(rows) > self.max_rows:
            raise RequestTooLargeError(
                f"The request has {len(rows):,} rows, and the limit is {self.max_rows:,}. Send them in several parts."
            )
        if self._text_keys and max(map(len, bodies)) > MAX_TEXT_LENGTH:
            self._check_text_lengths(rows)
        views = from_rows(rows, self._model.schema, map(len, requests))
        with limit_threads(1 if len(rows) * self._cells_per_row < MIN_THREADED_CELLS else None):
            opinion = self._model.predict_opinion(views, self._policy)
        table = build_prediction_table(self._model, opinion)
        ids = chain.from_iterable(map(self._get_row_ids, requests))
        columns = table.to_pydict()
        values = zip(ids, *columns.values(), strict=True)
        response_rows = (dict(zip(self._response_columns, row, strict=True)) for row in values)
        responses = [
            to_json(
                {"rows": list(islice(response_rows, len(request_rows))), "model_id": self._model_id},
                inf_nan_mode="null",
            )
            for request_rows in requests
        ]
        self.drift_monitor.record_batch(views, opinion)
        self.metrics.record_rows(columns["prediction"], columns["reason"])
        return responses

    def _check_text_lengths(self, rows: list[Any]) -> None:
        for index, row in enumerate(rows):
            for key, value in row.items() if isinstance(row, dict) else ():
                if normalize_name(key) in self._text_keys and (length := _get_text_length(value)) > MAX_TEXT_LENGTH:
                    raise RequestTooLargeError(
                        f"Row {index}, column {key!r} has {length:,} characters, and the limit for one text is "
                        f"{MAX_TEXT_LENGTH:,}. Shorten it, or use `tmlc predict`."
                    )

    def _get_row_ids(self, rows: list[dict[str, Any]]) -> Sequence[Any]:
        """Return the values of an id column such as `sample_id`, or else the row indices."""
        id_columns = filter_by_role(ID, rows[0].keys() - self._model_keys)
        if not id_columns:
            return range(len(rows))
        column = min(
            id_columns, key=lambda name: (normalize_name(name) != "id", bool(filter_by_role(GROUP, [name])), name)
        )
        return [row.get(column) for row in rows]


def _get_text_length(value: Any) -> int:
    """Return the length of the longest string in `value`. A view can be sent as a list or an object."""
    if isinstance(value, list | dict):
        return max(map(_get_text_length, value.values() if isinstance(value, dict) else value), default=0)
    return len(value) if isinstance(value, str) else 0


def _parse_rows(body: bytes) -> list[Any]:
    try:
        request = from_json(body, cache_strings="keys")  # accepts NaN, which Python writes for a missing cell
    except ValueError as error:
        raise MalformedRequestError(f"The body is not JSON in UTF-8 ({error}). {_FORMAT_HINT}.") from None
    rows = request.get("rows") if isinstance(request, dict) else None
    if not isinstance(rows, list) or not rows:
        raise DataError(f'The request has no list of "rows". {_FORMAT_HINT}, with at least one row.')
    return rows


def _describe_view(view: View) -> dict[str, Any]:
    """A view without named columns is sent under the view's name, as a list of `width` numbers."""
    columns = [encoder.describe_input() for encoder in view.encoders or map(NumberEncoder, view.columns)]
    return {"name": view.name, "width": view.width, "columns": columns}
