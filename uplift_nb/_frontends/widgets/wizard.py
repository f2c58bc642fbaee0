"""The wizard's controls. They are made once, so that the keyboard's focus stays where it is."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import ipywidgets
from IPython.display import display

from uplift_nb._frontends.widgets.showing import close_all, view_of
from uplift_nb._views.html import MAX_WIDTH_PX

_BUTTONS = {"yes": "Yes", "next": "Next", "all": "Run it all", "skip": "Skip", "back": "Back"}
_NO_KERNEL = "The wizard's buttons need a running kernel. Its results are below."


class WizardBox(ipywidgets.VBox):  # type: ignore[misc]
    def __init__(
        self, clicked: Callable[[str], None], targets: Mapping[str, str], needs_no_data: str
    ) -> None:
        def field(kind: Any, label: str, label_px: int, width_px: int) -> Any:
            style = {"description_width": f"{label_px}px"}
            return kind(description=label, style=style, layout={"width": f"{width_px}px"})

        def button(name: str, label: str) -> Any:
            made = ipywidgets.Button(
                description=label, layout={"width": "auto", "min_width": "90px"}
            )
            made.on_click(lambda _: clicked(name))
            return made

        self.model = field(ipywidgets.Dropdown, "Model", 50, 360)
        self.data = field(ipywidgets.Dropdown, "Data", 50, 360)
        self.targets = {
            name: field(ipywidgets.Text, text, 220, 340) for name, text in targets.items()
        }
        self.variable = field(ipywidgets.Text, "Variable", 60, 240)
        self._body, self._messages, self._footer, self._copy = (ipywidgets.HTML() for _ in range(4))
        self._parts = {name: button(name, label) for name, label in _BUTTONS.items()}
        self._parts["next"].button_style = "primary"
        buttons = ipywidgets.HBox(list(self._parts.values()))
        self._parts |= {
            "pick": ipywidgets.VBox([self.model, self.data]),
            "targets": ipywidgets.VBox(list(self.targets.values())),
            "copy": self._copy,
            "keep": ipywidgets.HBox([self.variable, button("keep", "Keep the dataset")]),
        }
        take = ipywidgets.HBox([self._copy, self._parts["keep"]])
        forms = [self._parts["pick"], self._parts["targets"], take]
        super().__init__(
            [self._body, *forms, self._messages, buttons, self._footer],
            layout={"max_width": f"{MAX_WIDTH_PX}px"},
        )
        self.add_class("uplift-nb-wizard")
        self._outputs: list[
            tuple[Any, Any]
        ] = []  # for each display: the widget's, and its record's
        self._record = {"text/plain": ""}

        def chosen(_: object) -> None:
            self.data.layout.visibility = "hidden" if self.model.value == needs_no_data else None

        self.model.observe(chosen, "value")

    def _ipython_display_(self, **_: Any) -> None:
        """A widget does not outlive its kernel, so a record in plain HTML goes with it."""
        live = display({**view_of(self), "text/plain": _NO_KERNEL}, raw=True, display_id=True)
        self._outputs.append((live, display(self._record, raw=True, display_id=True)))

    def list_choices(self, models: Sequence[str], data: Sequence[str]) -> None:
        for menu, options in ((self.model, models), (self.data, data)):
            if list(menu.options) != list(options):
                menu.options = options
                menu.index = 0 if options else None

    def offer(self, copy_html: str, name: str) -> None:
        self._copy.value = copy_html
        self.variable.value = self.variable.value or name

    def show(self, body: str, messages: str, parts: Set[str], next_label: str) -> None:
        self._body.value, self._messages.value = body, messages
        self._parts["next"].description = next_label
        is_button_gone = False
        for name, part in self._parts.items():
            is_button_gone |= name in _BUTTONS and name not in parts and not part.layout.display
            part.layout.display = None if name in parts else "none"
        if is_button_gone and self._outputs and hasattr(self, "focus"):  # from ipywidgets 8 on
            self._parts["next"].focus()

    def show_below(self, html: str) -> None:
        self._footer.value = html

    def save(self, html: str, text: str) -> None:
        self._record = {"text/html": html, "text/plain": text}
        for _, record in self._outputs:
            record.update(self._record, raw=True)

    def finish(self, html: str, text: str) -> None:
        """Leaves only the record."""
        self.save(html, text)
        for live, _ in self._outputs:
            live.update({"text/plain": ""}, raw=True)
        close_all(self)
