"""How a notebook looks as slides. `refresh` writes this into each notebook's metadata.

jupyterlab-deck leaves text at notebook size, but applies the styles that it finds there, so they
travel with the file.
"""


def _scaled(pixels: int) -> str:
    """That many pixels on a 1920 x 1080 screen, and the same share of any other."""
    return f"min({pixels / 19.2:.3f}vw, {pixels / 10.8:.3f}vh)"


_PIXELS = {
    "--jp-content-font-size1": 30,
    "--jp-content-font-size2": 34,
    "--jp-content-font-size3": 38,
    "--jp-content-font-size4": 44,
    "--jp-content-font-size5": 60,
    "--jp-code-font-size": 26,
    "--jp-ui-font-size1": 26,
    "--jp-widgets-font-size": 26,
    "--jp-widgets-inline-height": 44,
    "--jp-widgets-inline-width-tiny": 130,
    "--jp-widgets-slider-handle-size": 26,
    "--jp-widgets-slider-track-thickness": 8,
}
STYLE_KEY = "@deathbeds/jupyterlab-fonts"
STYLE = {
    "styles": {
        ":root": {
            "&.jp-Deck .jp-Notebook": {
                **{name: _scaled(pixels) for name, pixels in _PIXELS.items()},
                "--jp-content-line-height": "1.35",
                "--jp-content-heading-margin-top": "0.3em",
                "--jp-content-heading-margin-bottom": "0.4em",
                "--jp-code-line-height": "1.25",
            },
            # The blank page after a notebook's end would leave each slide scrolled out of sight.
            "&.jp-Deck .jp-WindowedPanel-outer::after": {"display": "none"},
            "&.jp-Deck .jp-InputPlaceholder": {"display": "none"},  # a diagram's folded code
            "&.jp-Deck .jupyter-widgets": {"font-size": _scaled(26)},
            "&.jp-Deck .jp-Cell.jp-deck-mod-onscreen": {"margin-top": _scaled(10)},
            "&.jp-Deck .jp-RenderedImage img": {"width": _scaled(1100), "height": "auto"},
            "&.jp-Deck .jp-RenderedHTMLCommon table": {"font-size": _scaled(28)},
        }
    }
}
