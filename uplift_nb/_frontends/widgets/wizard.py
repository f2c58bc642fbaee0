"""The wizard's controls. They are made once, so that the keyboard's focus stays where it is."""

from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import ipywidgets
from IPython.display import display

from uplift_nb._frontends.widgets.showing import close_all, view_of
from uplift_nb._views.html import MAX_WIDTH_PX

_NO_KERNEL = "The wizard's buttons need a running kernel. Its results are below."

Update = Callable[[dict[str, Any]], None]  # puts a mime bundle into one output


class WizardBox(ipywidgets.VBox):  # type: ignore[misc]
    def __init__(
        self,
        clicked: Callable[[str], None],
        buttons: Mapping[str, str],
        warning_buttons: Mapping[str, str],
        targets: Mapping[str, str],
        needs_no_data: str,
    ) -> None:
        """The mappings give the labels of the controls, by their names."""

        def field(kind: Any, label: str, label_px: int, width_px: int) -> Any:
            layout = {"width": f"{width_px}px", "max_width": "98%"}
            style = {"description_width": f"{label_px}px"}
            return kind(description=label, style=style, layout=layout)

        def button(name: str, label: str) -> Any:
            made = ipywidgets.Button(
                description=label, layout={"width": "auto", "min_width": "90px"}
            )
            made.on_click(lambda _: clicked(name))
            return made

        def row(parts: Sequence[Any]) -> Any:
            return ipywidgets.HBox(parts, layout={"flex_flow": "row wrap"})

        self.model = field(ipywidgets.Dropdown, "Model", 50, 360)
        self.data = field(ipywidgets.Dropdown, "Data", 50, 360)
        self.targets = {
            name: field(ipywidgets.Text, text, 190, 310) for name, text in targets.items()
        }
        self.variable = field(ipywidgets.Text, "Variable", 60, 240)
        self._warning, self._body, self._messages, self._footer = (
            ipywidgets.HTML() for _ in range(4)
        )
        labels = {**buttons, **warning_buttons}
        self._buttons = {name: button(name, label) for name, label in labels.items()}
        for name in ("next", *list(warning_buttons)[:1]):
            self._buttons[name].button_style = "primary"
        self._forms = {
            "pick": ipywidgets.VBox([self.model, self.data]),
            "targets": ipywidgets.VBox(list(self.targets.values())),
            "keep": row([self.variable, button("keep", "Keep the dataset")]),
        }
        above, below = (
            row([self._buttons[n] for n in each]) for each in (warning_buttons, buttons)
        )
        forms = self._forms.values()
        super().__init__(
            [self._warning, above, self._body, *forms, self._messages, below, self._footer],
            layout={"max_width": f"{MAX_WIDTH_PX}px"},
        )
        self.add_class("uplift-nb-wizard")
        self._outputs: list[tuple[Update, Update]] = []  # the widget's, and its record's
        self._record = {"text/plain": ""}

        def chosen(_: object) -> None:
            self.data.layout.visibility = "hidden" if self.model.value == needs_no_data else None

        self.model.observe(chosen, "value")

    def _ipython_display_(self, **_: Any) -> None:
        handles = [display({"text/plain": ""}, raw=True, display_id=True) for _ in range(2)]
        self.show_in(*(partial(handle.update, raw=True) for handle in handles))

    def show_in(self, live: Update, record: Update) -> None:
        """A widget does not outlive its kernel, so a record in plain HTML goes with it."""
        self._outputs.append((live, record))
        live({**view_of(self), "text/plain": _NO_KERNEL})
        record(self._record)

    def list_choices(self, models: Sequence[str], data: Sequence[str]) -> None:
        for menu, options in ((self.model, models), (self.data, data)):
            if list(menu.options) != list(options):
                menu.options = options
                menu.index = 0 if options else None

    def show(
        self, warning: str, body: str, messages: str, controls: Set[str], next_label: str
    ) -> None:
        self._warning.value, self._body.value, self._messages.value = warning, body, messages
        self._warning.layout.display = None if warning.strip() else "none"
        self._buttons["next"].description = next_label
        is_button_gone = any(
            name not in controls and not part.layout.display for name, part in self._buttons.items()
        )
        for name, part in (self._buttons | self._forms).items():
            part.layout.display = None if name in controls else "none"
        # Widgets can take the focus from ipywidgets 8 on.
        if is_button_gone and "next" in controls and self._outputs and hasattr(self, "focus"):
            self._buttons["next"].focus()

    def show_below(self, html: str) -> None:
        self._footer.value = html

    def save(self, html: str, text: str) -> None:
        self._record = {"text/html": html, "text/plain": text}
        for _, record in self._outputs:
            record(self._record)

    def finish(self, html: str, text: str) -> None:
        """Leaves only the record."""
        self.save(html, text)
        for live, _ in self._outputs:
            live({"text/plain": ""})
        close_all(self)
