"""MLflow logs to a folder of the run's own, whatever server or database the code names."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drygpu.engine.simulation import Simulation, replaces
from drygpu.patches import variables


class _Store:
    address = ""


@contextmanager
def in_the_block(simulation: Simulation) -> Iterator[None]:
    settings = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
    with tempfile.TemporaryDirectory() as folder, variables(settings):
        simulation.state(_Store).address = Path(os.path.realpath(folder), "mlruns").as_uri()
        yield


@replaces("mlflow.tracking._model_registry.utils", "_resolve_registry_uri")
@replaces("mlflow.tracking._tracking_service.utils", "_resolve_tracking_uri")
def _address(simulation: Simulation, *_: Any, **__: Any) -> str:
    return simulation.state(_Store).address


@replaces("mlflow.utils.rest_utils", "http_request")
def _request(simulation: Simulation, *_: Any, **__: Any) -> None:
    """Refuse a request to a server, such as from a client that was made before the block."""
    raise simulation.refusal("would log to an MLflow server", "A simulated run sends nothing.")
