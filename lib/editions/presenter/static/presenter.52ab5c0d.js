// A JupyterLab extension that makes jupyterlab-deck's slides answer a clicker's keys.
// It does nothing outside the deck. pyproject.toml installs it as it is, with no build step.
// Browsers cache it for a year, so its name has a hash of its contents, which a test checks.
(() => {
  const STEPS = {
    PageDown: 1, " ": 1, ArrowRight: 1, ArrowDown: 1, End: Infinity,
    PageUp: -1, ArrowLeft: -1, ArrowUp: -1, Home: -Infinity,
  };
  const BLANK = "lecture-blank";
  const STYLE = `
    body[data-jp-deck-mode] .Toastify__toast-container, /* it would cover the arrows */
    .jp-Deck .jp-collapseHeadingButton, .jp-Deck .jp-Collapser { display: none !important; }
    body[data-jp-deck-mode] :is(#main, #jp-main-content-panel, #jp-main-dock-panel) {
      background: var(--jp-layout-color0);
    }
    body.${BLANK}[data-jp-deck-mode]::after {
      content: ""; position: fixed; inset: 0; z-index: 10000; background: black;
    }`;

  function isStep(cell) {
    return !["skip", "notes"].includes(cell.model.getMetadata("slideshow")?.slide_type);
  }

  function leaveEditor(notebook) {
    if (notebook.activeCell.model.type === "markdown") notebook.activeCell.rendered = true;
    notebook.mode = "command";
  }

  function move(notebook, by) {
    const now = notebook.activeCellIndex;
    const steps = notebook.widgets.flatMap((cell, i) => (isStep(cell) || i === now ? [i] : []));
    const position = Math.max(0, Math.min(steps.indexOf(now) + by, steps.length - 1));
    leaveEditor(notebook);
    notebook.deselectAll();
    notebook.activeCellIndex = steps[position];
    notebook.activeCell.node.focus({ preventScroll: true });
    notebook.activeCell.node.scrollIntoView({ block: "nearest" });
  }

  async function runAndStay(app, notebook) {
    await app.commands.execute("notebook:run-cell");
    // An edit can make the result longer than the slide.
    requestAnimationFrame(() => notebook.activeCell.node.scrollIntoView({ block: "nearest" }));
  }

  // What a key does, or nothing if it belongs to the text that is being typed, or to JupyterLab.
  function actionFor(event, app, notebook) {
    const { key, target } = event;
    const command = event.ctrlKey || event.metaKey;
    const inEditor = target.closest(".cm-editor");
    const inTextBox = target.isContentEditable || target.matches("textarea, input");
    const step = STEPS[key] * (key === " " && event.shiftKey ? -1 : 1);
    if (key === "Enter" && (event.shiftKey || event.altKey || command)) {
      return () => runAndStay(app, notebook);
    }
    if (key === "F5") return () => {}; // a clicker's "start" button, which would reload the page
    if (inEditor || inTextBox) {
      const hasNoUseHere = /^Page/.test(key) || (!inEditor && /^Arrow(Up|Down)/.test(key));
      return hasNoUseHere && !command ? () => move(notebook, step) : undefined;
    }
    if (step) return () => command || event.altKey || move(notebook, step);
    if (command) return undefined;
    if (/^[bB.]$/.test(key)) return () => document.body.classList.add(BLANK);
    // JupyterLab's one-letter shortcuts add, cut and convert cells.
    const opensProse = key === "Enter" && notebook.activeCell.model.type !== "code";
    return key.length === 1 || opensProse ? () => {} : undefined;
  }

  function activate(app) {
    document.head.append(Object.assign(document.createElement("style"), { textContent: STYLE }));
    const presented = () => {
      const panel = app.shell.currentWidget;
      return document.body.dataset.jpDeckMode && panel?.content?.activeCell && panel.content;
    };

    function onKey(event) {
      const notebook = presented();
      const elsewhere = ".jp-Dialog, .lm-Menu, .jp-ModalCommandPalette, .jp-SidePanel";
      if (!notebook || event.target.closest(elsewhere)) return;
      const action = document.body.classList.contains(BLANK)
        ? () => document.body.classList.remove(BLANK)
        : actionFor(event, app, notebook);
      if (action) {
        event.preventDefault();
        event.stopImmediatePropagation();
        action();
      }
    }
    window.addEventListener("keydown", onKey, { capture: true });

    // JupyterLab selects the cell nearest to a click, which could be a step that is still to come.
    function onClick(event) {
      const { target } = event;
      document.body.classList.remove(BLANK);
      if (presented() && target.closest(".jp-Notebook") && !target.closest(".jp-deck-mod-visible")) {
        event.preventDefault();
        event.stopImmediatePropagation();
        move(presented(), 0);
      }
    }
    for (const type of ["mousedown", "dblclick"]) {
      window.addEventListener(type, onClick, { capture: true });
    }

    // Run All ends on the last cell, and nobody wants to start a talk there.
    new MutationObserver(() => {
      const notebook = presented();
      if (!notebook) return;
      const atEnd = notebook.activeCellIndex === notebook.widgets.length - 1;
      move(notebook, atEnd ? -Infinity : 0);
    }).observe(document.body, { attributeFilter: ["data-jp-deck-mode"] });
  }

  // JupyterLab loads an extension as a Module Federation container, which has these two functions.
  const plugin = { id: "resource-accounting-lecture:presenter", autoStart: true, activate };
  (window._JUPYTERLAB ??= {})["resource-accounting-lecture"] = {
    init() {},
    get: async () => () => ({ __esModule: true, default: plugin }),
  };
})();
