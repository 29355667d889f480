// Search that leads to the words that were asked for, and a few things that a phone needs.
// It listens on the document, so that it runs before the search starts.
document.addEventListener("DOMContentLoaded", () => {
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const asked = new URLSearchParams(location.search);

  for (const output of all(".cell_output pre")) {
    const isATable = /\S {2,}\S/.test(output.textContent);
    output.classList.toggle("sentences", !isATable);
  }
  for (const link of all(".bd-sidebar-secondary a, .bd-sidebar-primary a")) {
    link.addEventListener("click", () => {
      all("dialog[open]").forEach((drawer) => drawer.close());
      all("input.sidebar-toggle").forEach((toggle) => (toggle.checked = false));
    });
  }

  // On a page that search has led to. A match as it was typed beats one in another letter case.
  const words = (asked.get("find") ?? "").split(/\s+/).filter(Boolean);
  const article = document.querySelector("article") ?? document.body; // the search page has none
  words.forEach((word) => _highlightText(article, word.toLowerCase(), "highlighted"));
  const marks = all(".highlighted", article).filter((mark) => mark.checkVisibility());
  const best = marks.find((mark) => words.includes(mark.textContent)) ?? marks[0];
  if (words.length && !location.hash) {
    addEventListener("load", () => best?.scrollIntoView({ block: "center", behavior: "instant" }));
  }

  if (typeof Search === "undefined") return;
  const toText = Search.htmlToText;
  Search.htmlToText = (html, anchor) => {
    const page = new DOMParser().parseFromString(html, "text/html").querySelector("article");
    return toText(`<div role="main">${page.innerHTML}</div>`, anchor);
  };

  // A term of the glossary comes first, and then the page that explains it. The best is last.
  const search = Search._performSearch;
  Search._performSearch = (query, ...rest) => {
    localStorage.removeItem("sphinx_highlight_terms"); // each link carries its own
    const term = query.trim().toLowerCase();
    const [page, anchor] = GLOSSARY[term] ?? [];
    const definition = `#term-${term.replace(/\W+/g, "-")}`;
    const isDefinition = ([name, , at]) => name === "glossary" && at.toLowerCase() === definition;
    const rank = (result) => (isDefinition(result) ? 2 : result[0] === page ? 1 : 0);
    const results = search(query, ...rest);
    for (const result of results) {
      if (result[0] === page) result[2] ||= `#${anchor}`;
    }
    return results.sort((a, b) => rank(a) - rank(b));
  };
  const addWords = () => {
    for (const link of all("#search-results li > a")) {
      const target = new URL(link.href);
      target.searchParams.set("find", asked.get("q"));
      link.href = target;
    }
  };
  new MutationObserver(addWords).observe(document.body, { childList: true, subtree: true });
});
