"""The comparison methods, as scikit-learn estimators. A method's module is imported on first use."""

import inspect
import re
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from tmlc_dist.errors import ConfigError

# Keyed by the name that tables display. The same name in lower case selects the method.
_CLASS_PATHS_BY_DISPLAY_NAME = {
    "TLC": "tlc:TLC",
    "H2T": "h2t:H2T",
    "TMC": "evidential:TMC",
    "ECML": "evidential:ECML",
    "DUA-Nets": "dua_nets:DUANets",
    "DCP": "dcp:DCP",
    "UIMC": "uimc:UIMC",
    "DMVLS": "dmvls:DMVLS",
    "Logistic": "logistic:Logistic",
    "SMOTE-logistic": "smote:SmoteLogistic",
    "SVM": "svm:SVM",
    "LightGBM": "boosting:LightGBM",
}
_CLASS_PATHS = {name.lower(): class_path for name, class_path in _CLASS_PATHS_BY_DISPLAY_NAME.items()}
DISPLAY_NAMES = {name.lower(): name for name in _CLASS_PATHS_BY_DISPLAY_NAME}
NAMES = tuple(_CLASS_PATHS)


def make(name: str, random_state: int) -> Any:
    """Create an unfitted estimator. `name` is in `NAMES`, or is the `package.module:Name` of a class or factory."""
    if name in _CLASS_PATHS:
        return resolve_name(f"{__name__}.{_CLASS_PATHS[name]}")(random_state=random_state)
    if ":" not in name:
        raise ConfigError(
            f"Unknown method {name!r}. Choose from {', '.join(NAMES)}, or name your own as package.module:Name."
        )
    try:
        factory = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import the method {name!r}: {error}. Write it as package.module:Name, and install the module "
            "or add its directory to PYTHONPATH."
        ) from error
    try:
        estimator = factory(random_state=random_state)
    except TypeError as error:
        raise ConfigError(f"The method {name!r} must be a class or function taking `random_state`: {error}.") from error
    if missing_methods := [method for method in ("fit", "predict", "predict_proba") if not hasattr(estimator, method)]:
        raise ConfigError(
            f"The method {name!r} has no {' or '.join(missing_methods)}. It must be a scikit-learn classifier."
        )
    return estimator


def describe_method(name: str) -> str:
    """Return the text that identifies a method's results: its parameters and, if user-defined, its source code."""
    estimator = make(name, 0)
    text = repr(estimator.get_params()) if hasattr(estimator, "get_params") else ""
    if name not in _CLASS_PATHS:
        with suppress(OSError, TypeError):
            text += inspect.getsource(resolve_name(name))
    return re.sub(r" at 0x\w+", "", text)
