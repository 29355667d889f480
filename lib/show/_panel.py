"""Controls above a result that follows them."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import ipywidgets as widgets


class Panel(widgets.VBox):  # type: ignore[misc]
    """`render` takes the controls' values, by name, and returns HTML.

    `still` is the first result as plain text, for a stored notebook, where no control works.
    `applies` takes the values too, and names the controls to show.
    """

    def __init__(
        self,
        controls: Mapping[str, Any],
        render: Callable[..., str],
        still: str,
        applies: Callable[[dict[str, Any]], Container[str]] = dict,
    ) -> None:
        self.controls, self.result, self._still = dict(controls), widgets.HTML(), still

        def update(_: object = None) -> None:
            values = {name: each.value for name, each in controls.items()}
            self.result.value, shown = render(**values), applies(values)
            for name, each in controls.items():
                each.layout.display = None if name in shown else "none"

        for control in controls.values():
            control.style.description_width, control.layout.width = "9em", "auto"
            control.observe(update, "value")
        update()
        columns = dict(grid_template_columns="repeat(auto-fill, minmax(26em, 1fr))")
        grid = widgets.GridBox(list(controls.values()), layout=columns)
        super().__init__([grid, self.result], layout=dict(max_width="66em"))

    def __repr__(self) -> str:
        return f"{self._still}\n\nRun this cell in JupyterLab to get the controls."

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return super()._repr_mimebundle_(**options) | {"text/plain": repr(self)}  # not cut short
